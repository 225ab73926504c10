"""The `moefuse` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict

import torch

import moefuse
from moefuse.bench import command as bench


def info(arguments: argparse.Namespace) -> int:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    reports = {device: moefuse.describe_device(device) for device in ("cpu", *(gpus or ["cuda"]))}
    if arguments.json:
        devices = {device: asdict(report) for device, report in reports.items()}
        versions = {"moefuse": moefuse.__version__, "torch": torch.__version__}
        print(json.dumps({**versions, "devices": devices}, indent=2))
        return 0

    print(f"moefuse {moefuse.__version__}, PyTorch {torch.__version__}")
    for device, report in reports.items():
        print(f"{device:8}{report.kernels or 'none':6}{report.reason}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="moefuse", description=moefuse.__doc__)
    parser.add_argument("--version", action="version", version=moefuse.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    info_parser = commands.add_parser("info", help="say which kernels this machine gets, and why")
    info_parser.set_defaults(run=info)
    bench_parser = commands.add_parser(
        "bench", help="check a training step, and time it beside peers"
    )
    bench.add_arguments(bench_parser)
    bench_parser.set_defaults(run=bench.run)
    for subparser in (info_parser, bench_parser):
        subparser.add_argument("--json", action="store_true", help="print JSON instead of text")

    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except (ValueError, TypeError, torch.OutOfMemoryError) as error:
        print(f"moefuse: {error}", file=sys.stderr)
        return 2
    return status
