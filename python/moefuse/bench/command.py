"""The options and the course of `moefuse bench`."""

import argparse
import json
import sys
from dataclasses import asdict, replace

import torch

import moefuse
from moefuse.bench import contenders, fusion, kernels, measure, peers, quantizers, workload
from moefuse.bench.workload import DISTRIBUTIONS, FUSION_ROWS, RECIPES, SHAPES, Shape

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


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
    parser.add_argument("--recipe", choices=RECIPES, help="moefuse's; its peers take none")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda, if there is one")
    parser.add_argument(
        "--portable", action="store_true", help="on Hopper, run the kernels of other GPUs"
    )
    parser.add_argument(
        "--rows",
        nargs="+",
        type=_positive,
        help="for each expert, in place of the shape's "
        "(with --fusion, qwen3.5-ep32 has 2560, 4096 and 8192)",
    )
    against = parser.add_mutually_exclusive_group()
    against.add_argument(
        "--fusion",
        action="store_true",
        help="time moefuse.ops fused beside unfused, with packed and discrete weights",
    )
    against.add_argument(
        "--quantizers", action="store_true", help="time moefuse.quantize beside a copy"
    )
    against.add_argument("--kernels", action="store_true", help="time each GPU kernel of the step")
    against.add_argument(
        "--peers",
        nargs="*",
        choices=contenders.PEERS,
        help="default: loop on the CPU, the rest on a GPU; no-recipe only with --recipe",
    )
    parser.add_argument("--trials", type=_positive, default=7)
    parser.add_argument(
        "--steps",
        type=_positive,
        help=f"in a trial (default: 20, with --fusion {fusion.GPU_STEPS}, on the CPU 3)",
    )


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
        self.fusion: bool = arguments.fusion
        self.quantizers: bool = arguments.quantizers
        self.kernels: bool = arguments.kernels
        if self.kernels and not on_gpu:
            raise ValueError("--kernels: expected a GPU, got the CPU")
        self.recipe: str | None = arguments.recipe
        self.shapes: list[Shape] = []
        for text in arguments.shapes or ["qwen3.5-ep32" if on_gpu else "small"]:
            shape = workload.parse_shape(text)
            usual = FUSION_ROWS.get(text, [shape.mean_rows]) if self.fusion else [shape.mean_rows]
            self.shapes += [replace(shape, mean_rows=rows) for rows in arguments.rows or usual]
        self.dtype = _DTYPES[arguments.dtype]
        for shape in self.shapes:
            workload.require_room(shape, self.device, self.dtype)
        self.trials: int = arguments.trials
        gpu_steps = fusion.GPU_STEPS if self.fusion else 20
        self.steps: int = arguments.steps or (gpu_steps if on_gpu else 3)

        available = contenders.available_peers(self.device, self.dtype)
        default = contenders.default_peers(self.device, self.dtype, self.recipe is not None)
        self.peers: list[str] = default if arguments.peers is None else arguments.peers
        if not set(self.peers) <= set(available):
            raise ValueError(
                f"--peers: expected some of {available} for {arguments.dtype} on {self.device}, "
                f"got {self.peers}"
            )

    def measure(
        self, shape: Shape, distribution: str
    ) -> peers.Result | fusion.Result | quantizers.Result | kernels.Result:
        def progress(doing: str) -> None:
            print(
                f"{shape.name} x {shape.mean_rows}, {distribution}: {doing}",
                file=sys.stderr,
                flush=True,
            )

        work = workload.make_workload(shape, distribution, self.device, self.dtype)
        work = replace(work, recipe=RECIPES[self.recipe] if self.recipe else None)
        if self.quantizers:
            return quantizers.compare(work, self.trials, self.steps, progress)
        progress("checking against FP64")
        if self.kernels:
            return kernels.compare(work, self.steps)
        if self.fusion:
            with moefuse.autocast(work.recipe):
                return fusion.compare(work, self.trials, self.steps, progress)
        return peers.compare(work, self.peers, self.trials, self.steps, progress)

    def setting(self) -> dict[str, object]:
        return {
            "moefuse": moefuse.__version__,
            "torch": torch.__version__,
            "device": self.report.name,
            "kernels": self.report.kernels,
            "dtype": str(self.dtype).removeprefix("torch."),
            **({"recipe": self.recipe} if self.recipe else {}),
            **({"threads": torch.get_num_threads()} if self.device.type == "cpu" else {}),
            "trials": self.trials,
            "steps": self.steps,
        }


def run(arguments: argparse.Namespace) -> int:
    with moefuse.force_portable_kernels(arguments.portable):
        return _run(Benchmark(arguments), arguments)


def _run(benchmark: Benchmark, arguments: argparse.Namespace) -> int:
    results = []
    try:
        for shape in benchmark.shapes:
            if "compiled" in benchmark.peers and not benchmark.fusion:
                torch.compiler.reset()  # or many shapes would pass the limit on recompiles
            results += [benchmark.measure(shape, counts) for counts in arguments.counts]
    except measure.WrongResultError as error:
        print(f"moefuse: wrong result on {error}", file=sys.stderr)
        return 1

    setting = benchmark.setting()
    if arguments.json:
        print(json.dumps({**setting, "results": [asdict(result) for result in results]}, indent=2))
    else:
        heading = ", ".join(f"{key} {value}" for key, value in setting.items())
        print(heading, *results, sep="\n\n")
    return 0
