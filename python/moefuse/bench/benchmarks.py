"""From the options of `moefuse bench` to its results."""

import argparse
import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

import moefuse
from moefuse.bench import (
    contenders,
    fusion,
    kernels,
    measure,
    peers,
    quantizers,
    routed,
    routed_workload,
    workload,
)
from moefuse.bench.routed_workload import RoutedShape
from moefuse.bench.workload import FUSION_ROWS, RECIPES, Shape

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def _refuse(arguments: argparse.Namespace, options: Sequence[str], reason: str) -> None:
    for option in options:
        if getattr(arguments, option) not in (None, False):
            raise ValueError(f"--{option}: expected only {reason}")


def _require_package(option: str, package: str) -> None:
    if find_spec(package) is None:
        raise ValueError(f"{option} needs {package}: pip install {package}")


class Benchmark(ABC):
    """It checks all its options when it is made, before anything is timed."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.device = torch.device(
            arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
        )
        self.report = moefuse.describe_device(self.device)
        if self.report.kernels is None:
            raise ValueError(
                f"no kernels for {self.device}: {self.report.reason}; try --device cpu"
            )
        self.on_gpu = self.device.type == "cuda"
        if arguments.kernels and not self.on_gpu:
            raise ValueError("--kernels: expected a GPU, got the CPU")
        self.recipe = RECIPES[arguments.recipe] if arguments.recipe else None
        self.dtype = DTYPES[arguments.dtype]
        self.trials: int = arguments.trials
        gpu_steps = fusion.GPU_STEPS if arguments.fusion else 20
        self.steps: int = arguments.steps or (
            gpu_steps if self.on_gpu and not arguments.model else 3
        )

        if (chart := arguments.chart) is not None:
            _refuse(
                arguments, ["fusion", "quantizers", "kernels", "model", "ranks"], "without --chart"
            )
            _require_package("--chart", "matplotlib")
            if chart.suffix.lower() not in (".svg", ".png", ".pdf") or not chart.parent.is_dir():
                raise ValueError(
                    f"--chart: expected an .svg, .png or .pdf in a folder that exists, got {chart}"
                )

    def choose_peers(self, available: list[str], default: list[str]) -> list[str]:
        chosen: list[str] = default if self.arguments.peers is None else self.arguments.peers
        if not set(chosen) <= set(available):
            raise ValueError(
                f"--peers: expected some of {available} for {self.arguments.dtype} on "
                f"{self.device}, got {chosen}"
            )
        return chosen

    @abstractmethod
    def results(self) -> Iterator[Any]: ...

    def setting(self) -> dict[str, object]:
        return {
            "moefuse": moefuse.__version__,
            "torch": torch.__version__,
            "device": self.report.name,
            "kernels": self.report.kernels,
            "dtype": self.arguments.dtype,
            **({"recipe": self.arguments.recipe} if self.recipe else {}),
            **({"reserved SMs": sms} if (sms := self.arguments.reserve_sms) else {}),
            **({} if self.on_gpu else {"threads": torch.get_num_threads()}),
            "trials": self.trials,
            "steps": self.steps,
        }


def _progress_of(label: str) -> measure.Progress:
    return lambda doing: print(f"{label}: {doing}", file=sys.stderr, flush=True)


class GroupedBenchmark(Benchmark):
    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments)
        _refuse(arguments, ["tokens"], "with --routed, --decode, --model or --ranks")
        self.shapes: list[Shape] = []
        for text in arguments.shapes or ["qwen3.5-ep32" if self.on_gpu else "small"]:
            shape = workload.parse_shape(text)
            own = [shape.mean_rows]
            usual = FUSION_ROWS.get(text, own) if arguments.fusion else own
            self.shapes += [replace(shape, mean_rows=rows) for rows in arguments.rows or usual]
        for shape in self.shapes:
            workload.require_room(shape, self.device, self.dtype)
        self.peers = self.choose_peers(
            contenders.available_peers(self.device, self.dtype),
            contenders.default_peers(self.device, self.dtype, self.recipe is not None),
        )

    def results(self) -> Iterator[Any]:
        for shape in self.shapes:
            if "compiled" in self.peers and not self.arguments.fusion:
                torch.compiler.reset()  # or many shapes would pass the limit on recompiles
            for distribution in self.arguments.counts or ["even", "ragged"]:
                yield self.measure(shape, distribution)

    def measure(
        self, shape: Shape, distribution: str
    ) -> peers.Result | fusion.Result | quantizers.Result | kernels.Result:
        progress = _progress_of(f"{shape.name} x {shape.mean_rows}, {distribution}")
        work = workload.make_workload(shape, distribution, self.device, self.dtype)
        work = replace(work, recipe=self.recipe)
        if self.arguments.quantizers:
            return quantizers.compare(work, self.trials, self.steps, progress)
        progress("checking against FP64")
        if self.arguments.kernels:
            return kernels.compare(work, self.steps)
        if self.arguments.fusion:
            with moefuse.autocast(work.recipe):
                return fusion.compare(work, self.trials, self.steps, progress)
        return peers.compare(work, self.peers, self.trials, self.steps, progress)


class RoutedBenchmark(Benchmark):
    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments)
        _refuse(arguments, ["counts", "rows", "fusion", "quantizers"], "for sorted rows")
        if not arguments.routed:
            _refuse(arguments, ["kernels"], "for a layer's training step")
        if arguments.model:
            _refuse(arguments, ["peers"], "without --model")
            _require_package("--model", "transformers")
        if arguments.ranks:
            _refuse(arguments, ["peers"], "without --ranks")
        self.shapes: list[RoutedShape] = []
        for text in arguments.shapes or ["qwen3-30b" if self.on_gpu else "small"]:
            shape = routed_workload.parse_shape(text)
            usual = routed.DECODED_TOKENS if arguments.decode else [shape.tokens]
            self.shapes += [replace(shape, tokens=tokens) for tokens in arguments.tokens or usual]
        for shape, ranks in itertools.product(self.shapes, arguments.ranks or [1]):
            if shape.experts % ranks != 0:
                raise ValueError(f"--ranks: expected divisors of {shape.experts}, got {ranks}")
            own = replace(shape, experts=shape.experts // ranks)
            workload.require_room(own.grouped, self.device, self.dtype)
        available = routed.available_peers(self.shapes, self.device, self.dtype, arguments.decode)
        default = [peer for peer in available if peer != "no-recipe" or self.recipe]
        self.peers = self.choose_peers(available, default)

    def results(self) -> Iterator[Any]:
        for shape in self.shapes:
            if "compiled" in self.peers:
                torch.compiler.reset()
            yield from self.measure(shape)

    def measure(self, shape: RoutedShape) -> Sequence[Any]:
        course = self.trials, self.steps, _progress_of(f"{shape.name} x {shape.tokens}")
        if layers := self.arguments.model:
            from moefuse.bench import model  # which loads transformers

            return [model.compare(shape, layers, self.device, self.dtype, self.recipe, *course)]
        make = partial(routed_workload.make_workload, shape, self.device, self.dtype, self.recipe)
        if self.arguments.ranks:
            from moefuse.bench import exchange  # which loads torch.distributed

            return [
                exchange.project(make(ranks), ranks, *course)
                if ranks > 1
                else exchange.compare_with_moe(make(), *course)
                for ranks in self.arguments.ranks
            ]
        work = make()
        if self.arguments.kernels:
            return [routed.time_kernels(work, self.steps)]
        if self.arguments.decode:
            return routed.compare_decoding(work, self.peers, *course)
        return [routed.compare_steps(work, self.peers, *course)]
