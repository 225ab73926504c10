"""Where the time of moefuse's training step goes on a GPU, kernel by kernel."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile

from moefuse.bench import contenders, measure
from moefuse.bench.routed_workload import RoutedShape
from moefuse.bench.workload import Shape, Workload


@dataclass(frozen=True)
class Share:
    launches: float
    milliseconds: float
    tflops: float | None


@dataclass(frozen=True)
class Result:
    shape: Shape | RoutedShape
    counts: str
    kernels: dict[str, Share]
    """Of one step, in the order of their first launches."""

    def __str__(self) -> str:
        total = sum(share.milliseconds for share in self.kernels.values())
        lines = [
            f"{self.shape}, {self.counts}{' counts' if isinstance(self.shape, Shape) else ''}",
            f"  {'':30}{'launches':>9}{'ms/step':>9}{'share':>8}{'TFLOP/s':>9}",
        ]
        for name, share in self.kernels.items():
            time = share.milliseconds
            rate = "" if share.tflops is None else f"{share.tflops:9.0f}"
            lines.append(f"  {name:30}{share.launches:9.0f}{time:9.3f}{time / total:8.1%}{rate}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Span:
    """One launch, in microseconds."""

    name: str
    begin: float
    end: float


def _short(name: str) -> str:
    """Without its namespace, template arguments and parameters."""
    found = re.search(r"(\w+)[<(]", name.replace("(anonymous namespace)", ""))
    return name if found is None else found[1]


def _gemm_operations(shape: Shape | RoutedShape) -> dict[str, float]:
    """In the order in which a step runs them."""
    fc2 = shape.operations / 3 * shape.expert_size / (shape.fc1_size + shape.expert_size)
    fc1 = shape.operations / 3 - fc2
    return {"FC1": fc1, "FC2": fc2, "dh": fc2, "dw2": fc2, "dx": fc1, "dw1": fc1}


def shares(spans: Iterable[Span], steps: int, gemms: Mapping[str, float]) -> dict[str, Share]:
    """Of spans in the order of their ends. One that starts early counts from the previous end."""
    gemm_names = itertools.cycle(gemms)
    times = defaultdict(list)
    busy_until = float("-inf")
    for span in spans:
        name = next(gemm_names) if span.name == "gemm_kernel" else span.name
        times[name].append((span.end - max(span.begin, busy_until)) / 1e3)
        busy_until = span.end

    def share(name: str) -> Share:
        time = sum(times[name]) / steps
        return Share(
            len(times[name]) / steps, time, gemms[name] / time / 1e9 if name in gemms else None
        )

    return {name: share(name) for name in times}


def time_each(
    shape: Shape | RoutedShape,
    counts: str,
    step: Callable[[], object],
    steps: int,
    device: torch.device,
) -> Result:
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(2 * steps):  # the first half lets the GPU reach its clock
            step()
        torch.cuda.synchronize(device)

    spans = [
        Span(_short(event.name), event.time_range.start, event.time_range.end)
        for event in profiler.events()
        if event.device_type.name == "CUDA"
    ]
    gemms = _gemm_operations(shape)
    if sum(span.name == "gemm_kernel" for span in spans) != 2 * steps * len(gemms):
        raise RuntimeError("the profiler lost kernels, so the GEMMs cannot be told apart")
    spans.sort(key=lambda span: span.end)
    return Result(shape, counts, shares(spans[len(spans) // 2 :], steps, gemms))


def compare(work: Workload, steps: int) -> Result:
    contender = contenders.fused(work)
    measure.checked_error(work, contender, "moefuse")
    return time_each(work.shape, work.distribution, contender.step, steps, work.x.device)
