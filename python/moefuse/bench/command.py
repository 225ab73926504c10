"""The options and the course of `moefuse bench`."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

import moefuse
from moefuse.bench import contenders, fusion, measure, routed, routed_workload
from moefuse.bench.benchmarks import DTYPES, GroupedBenchmark, RoutedBenchmark
from moefuse.bench.workload import DISTRIBUTIONS, RECIPES, SHAPES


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
        "(default: qwen3.5-ep32 on a GPU, small on the CPU). With --routed, --decode, --model or "
        "--ranks: "
        f"{', '.join(routed_workload.SHAPES)}, or TOKENSxEXPERTSxKxHxF "
        "(default: qwen3-30b or small)",
    )
    on_tokens = parser.add_mutually_exclusive_group()
    on_tokens.add_argument(
        "--routed", action="store_true", help="time moefuse.moe, with its sort and combine"
    )
    on_tokens.add_argument(
        "--decode", action="store_true", help="time its forward pass alone, on 1 and 64 tokens"
    )
    on_tokens.add_argument(
        "--model",
        type=_positive,
        metavar="LAYERS",
        help="time a whole training step of a transformers model, with moefuse and without",
    )
    on_tokens.add_argument(
        "--ranks",
        nargs="+",
        type=_positive,
        help="time a rank's step under expert parallelism: 1 beside moe, more as a projection",
    )
    parser.add_argument(
        "--tokens", nargs="+", type=_positive, help="for those four, in place of the shape's"
    )
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="also draw the peers, as SVG, PNG or PDF"
    )
    parser.add_argument("--counts", nargs="+", choices=DISTRIBUTIONS, help="default: even ragged")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--recipe", choices=RECIPES, help="moefuse's; its peers take none")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda, if there is one")
    parser.add_argument(
        "--portable", action="store_true", help="on Hopper, run the kernels of other GPUs"
    )
    parser.add_argument(
        "--reserve-sms", type=int, default=0, metavar="N", help="have moefuse leave N SMs free"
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
        choices=contenders.PEERS | routed.PEERS,
        help="default: all that can run, but loop only on the CPU and no-recipe only with --recipe",
    )
    parser.add_argument("--trials", type=_positive, default=7)
    parser.add_argument(
        "--steps",
        type=_positive,
        help=f"in a trial (default: 20, with --fusion {fusion.GPU_STEPS}, "
        "with --model or on the CPU 3)",
    )


def run(arguments: argparse.Namespace) -> int:
    is_routed = arguments.routed or arguments.decode or arguments.model or arguments.ranks
    with (
        moefuse.force_portable_kernels(arguments.portable),
        moefuse.reserve_sms(arguments.reserve_sms),
    ):
        benchmark = RoutedBenchmark(arguments) if is_routed else GroupedBenchmark(arguments)
        try:
            results = list(benchmark.results())
        except measure.WrongResultError as error:
            print(f"moefuse: wrong result on {error}", file=sys.stderr)
            return 1

    setting = benchmark.setting()
    if arguments.json:
        print(json.dumps({**setting, "results": [asdict(result) for result in results]}, indent=2))
    else:
        print(", ".join(f"{key} {value}" for key, value in setting.items()), *results, sep="\n\n")
    if arguments.chart is not None:
        from moefuse.bench import chart  # which loads matplotlib

        named = [setting["device"], arguments.recipe or arguments.dtype]
        chart.draw(results, "Time per step: {}, {}".format(*named), arguments.chart)
    return 0
