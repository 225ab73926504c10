"""A step's error, time and memory."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch

from moefuse.bench.contenders import Contender, scaled_swiglu
from moefuse.bench.workload import Workload
from moefuse.recipes import NVFP4, Recipe

_ERROR_LIMITS = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}
# Rounding to E4M3 costs each operand 2.7%, and a gradient has passed through six of them.
_FP8_ERROR_LIMIT = 0.09
# E2M1 costs each 10 to 11%, and 14% if it is rounded stochastically.
_FP4_ERROR_LIMIT = 0.4

Key = TypeVar("Key")
Progress = Callable[[str], None]


class WrongResultError(Exception):
    pass


def require_small(error: float, dtype: torch.dtype, recipe: Recipe | None, label: str) -> float:
    limit = _FP4_ERROR_LIMIT if isinstance(recipe, NVFP4) else _FP8_ERROR_LIMIT
    limit = _ERROR_LIMITS[dtype] if recipe is None else limit
    if not error <= limit:
        raise WrongResultError(f"{label}: error {error:.2g} is above {limit}")
    return error


def checked_error(work: Workload, contender: Contender, label: str) -> float:
    label = f"{work.shape}, {work.distribution}, {label}"
    return require_small(_worst_error(work, contender), work.x.dtype, work.recipe, label)


def _worst_error(work: Workload, contender: Contender) -> float:
    """The largest relative L2 error against FP64, over experts, y and the four gradients."""
    y, dx, dw1, dw2, dprobs = contender.step()

    def errors() -> Iterator[torch.Tensor]:
        end = 0
        for expert, count in enumerate(work.counts):
            rows = slice(end, end := end + count)
            own = work.x[rows], work.w1[expert], work.w2[expert], work.probs[rows]
            x, w1, w2, probs = leaves = [part.detach().double().requires_grad_() for part in own]
            exact_y = scaled_swiglu(x @ w1.T, probs) @ w2.T
            exact = exact_y.detach(), *torch.autograd.grad(exact_y, leaves, work.dy[rows].double())
            actual = y[rows].detach(), dx[rows], dw1[expert], dw2[expert], dprobs[rows]
            norms = [part.norm() for part in exact]
            # Each dprob is a sum whose terms may cancel, so a few rows alone set no fair scale.
            norms[-1] = (
                (exact[0] * work.dy[rows]).div(probs.detach()[:, None]).norm().maximum(norms[-1])
            )
            for got, wanted, norm in zip(actual, exact, norms, strict=True):
                yield (got - wanted).norm() / norm.clamp_min(1e-300)

    return torch.stack(list(errors())).max().item()  # NaN if any is


def kept_bytes(forward: Callable[[], torch.Tensor], device: torch.device) -> int:
    """GPU memory that the forward pass leaves allocated, beyond its inputs and y."""
    before = torch.cuda.memory_allocated(device)
    y = forward()
    return torch.cuda.memory_allocated(device) - before - y.nbytes


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """The most GPU memory that a step takes beyond its inputs, with its results."""
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    step()
    return torch.cuda.max_memory_allocated(device) - before


class Stopwatch:
    """Moments in the device's own work: CUDA events on a GPU, and the clock on the CPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.events: list[torch.cuda.Event] = []
        self.seconds: list[float] = []

    def mark(self) -> None:
        if self.device.type == "cpu":
            self.seconds.append(time.perf_counter())
        else:
            self.events.append(torch.cuda.Event(enable_timing=True))
            self.events[-1].record(torch.cuda.current_stream(self.device))

    def laps(self) -> list[float]:
        """Milliseconds between consecutive marks."""
        if not self.events:
            return [(end - begin) * 1e3 for begin, end in itertools.pairwise(self.seconds)]
        self.events[-1].synchronize()
        return [begin.elapsed_time(end) for begin, end in itertools.pairwise(self.events)]


def milliseconds_per_call(call: Callable[[], object], calls: int, device: torch.device) -> float:
    stopwatch = Stopwatch(device)
    stopwatch.mark()
    for _ in range(calls):
        call()
    stopwatch.mark()
    return stopwatch.laps()[0] / calls


def without_host_time(
    call: Callable[[], object], calls: int, device: torch.device
) -> Callable[[], object]:
    """`calls` calls in one. A GPU would otherwise wait for Python between such short kernels."""

    def repeat() -> None:
        for _ in range(calls):
            call()

    if device.type == "cpu":
        return repeat
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        repeat()
    return graph.replay


def medians_in_turns(
    measurements: Mapping[Key, Callable[[], Sequence[float]]], trials: int, progress: Progress
) -> dict[Key, list[float]]:
    """The median of each figure that each measurement gives.

    A GPU at its power limit runs faster after a lighter load, so they take turns trial by trial,
    forwards and backwards in alternation, after one round that does not count.
    """
    figures: dict[Key, list[Sequence[float]]] = {key: [] for key in measurements}
    for trial in range(trials + 1):
        progress(f"trial {trial} of {trials}" if trial else "warming up")
        for key in reversed(figures) if trial % 2 else figures:
            figures[key].append(measurements[key]())
    return {
        key: [statistics.median(values) for values in zip(*rounds[1:], strict=True)]
        for key, rounds in figures.items()
    }


def median_times(
    calls: Mapping[Key, Callable[[], object]],
    device: torch.device,
    trials: int,
    steps: int,
    progress: Progress,
) -> dict[Key, float]:
    """Milliseconds per call."""

    def measure(call: Callable[[], object]) -> Sequence[float]:
        return [milliseconds_per_call(call, steps, device)]

    turns = {key: partial(measure, call) for key, call in calls.items()}
    return {key: times[0] for key, times in medians_in_turns(turns, trials, progress).items()}
