"""The options, the course and the report of `moefuse bench`."""

import argparse
import json
import sys
from dataclasses import asdict, dataclass

import torch

import moefuse
from moefuse.bench import contenders, measure, workload
from moefuse.bench.workload import DISTRIBUTIONS, SHAPES, Shape

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class Timing:
    milliseconds: float
    tflops: float
    speedup: float
    """How many times as fast moefuse is."""
    kept_mib: float | None


@dataclass(frozen=True)
class Result:
    shape: Shape
    counts: str
    error: float
    timings: dict[str, Timing]


class WrongResultError(Exception):
    pass


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shapes",
        nargs="*",
        metavar="SHAPE",
        help=f"{', '.join(SHAPES)}, or EXPERTSxROWSxHxF with ROWS for each expert "
        "(default: qwen3.5-ep32 on a GPU, small on the CPU)",
    )
    parser.add_argument("--counts", nargs="+", choices=DISTRIBUTIONS, default=["even", "ragged"])
    parser.add_argument("--dtype", choices=_DTYPES, default="bfloat16")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda, if there is one")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=contenders.PEERS,
        help="default: loop on the CPU, the rest on a GPU",
    )
    parser.add_argument("--trials", type=_positive, default=7)
    parser.add_argument("--steps", type=_positive, help="in a trial (default: 20, on the CPU 3)")


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.device = torch.device(
            arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
        )
        self.report = moefuse.describe_device(self.device)
        if self.report.kernels is None:
            raise ValueError(
                f"no kernels for {self.device}: {self.report.reason}; try --device cpu"
            )
        on_gpu = self.device.type == "cuda"
        self.shapes = [
            workload.parse_shape(text)
            for text in arguments.shapes or ["qwen3.5-ep32" if on_gpu else "small"]
        ]
        self.dtype = _DTYPES[arguments.dtype]
        for shape in self.shapes:
            workload.require_room(shape, self.device, self.dtype)
        self.trials: int = arguments.trials
        self.steps: int = arguments.steps or (20 if on_gpu else 3)

        available = contenders.available_peers(self.device, self.dtype)
        default = contenders.default_peers(self.device, self.dtype)
        self.peers: list[str] = default if arguments.peers is None else arguments.peers
        if not set(self.peers) <= set(available):
            raise ValueError(
                f"--peers: expected some of {available} for {arguments.dtype} on {self.device}, "
                f"got {self.peers}"
            )

    def measure(self, shape: Shape, distribution: str) -> Result:
        def progress(doing: str) -> None:
            print(f"{shape.name}, {distribution}: {doing}", file=sys.stderr, flush=True)

        progress("checking against FP64")
        work = workload.make_workload(shape, distribution, self.device, self.dtype)
        field = {"moefuse": contenders.fused(work)}
        error, limit = measure.worst_error(work, field["moefuse"]), measure.ERROR_LIMITS[self.dtype]
        if not error <= limit:
            raise WrongResultError(f"{shape}, {distribution}: error {error:.2g} is above {limit}")

        for peer in self.peers:
            progress(f"preparing {peer}")
            field[peer] = contenders.PEERS[peer](work)
            field[peer].step()
        times = measure.median_times(field, self.device, self.trials, self.steps, progress)

        timings = {}
        for name, time in times.items():
            kept = measure.kept_bytes(field[name], self.device)
            kept_mib = None if kept is None else kept / 2**20
            timings[name] = Timing(
                time, shape.operations / time / 1e9, time / times["moefuse"], kept_mib
            )
        return Result(shape, distribution, error, timings)

    def setting(self) -> dict[str, object]:
        return {
            "moefuse": moefuse.__version__,
            "torch": torch.__version__,
            "device": self.report.name,
            "kernels": self.report.kernels,
            "dtype": str(self.dtype).removeprefix("torch."),
            **({"threads": torch.get_num_threads()} if self.device.type == "cpu" else {}),
            "trials": self.trials,
            "steps": self.steps,
        }


def _table(result: Result) -> str:
    lines = [
        f"{result.shape}, {result.counts} counts (error against FP64: {result.error:.1e})",
        f"  {'':10}{'ms/step':>9}{'TFLOP/s':>10}{'moefuse is':>12}{'MiB kept':>10}",
    ]
    for name, timing in result.timings.items():
        kept = "-" if timing.kept_mib is None else f"{timing.kept_mib:.0f}"
        lines.append(
            f"  {name:10}{timing.milliseconds:9.2f}{timing.tflops:10.3g}"
            f"{timing.speedup:11.2f}x{kept:>10}"
        )
    return "\n".join(lines)


def run(arguments: argparse.Namespace) -> int:
    benchmark = Benchmark(arguments)
    results = []
    try:
        for shape in benchmark.shapes:
            if "compiled" in benchmark.peers:
                torch.compiler.reset()  # or many shapes would pass the limit on recompiles
            results += [benchmark.measure(shape, counts) for counts in arguments.counts]
    except WrongResultError as error:
        print(f"moefuse: wrong result on {error}", file=sys.stderr)
        return 1

    setting = benchmark.setting()
    if arguments.json:
        print(json.dumps({**setting, "results": [asdict(result) for result in results]}, indent=2))
    else:
        heading = ", ".join(f"{key} {value}" for key, value in setting.items())
        print(heading, *map(_table, results), sep="\n\n")
    return 0
