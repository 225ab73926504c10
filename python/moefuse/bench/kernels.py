"""Where the time of moefuse's training step goes on a GPU, kernel by kernel."""

import re
from collections import defaultdict
from collections.abc import Callable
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


@dataclass(frozen=True)
class Result:
    shape: Shape | RoutedShape
    counts: str
    kernels: dict[str, Share]
    """Of one step."""

    def __str__(self) -> str:
        total = sum(share.milliseconds for share in self.kernels.values())
        lines = [
            f"{self.shape}, {self.counts}{' counts' if isinstance(self.shape, Shape) else ''}",
            f"  {'':42}{'launches':>9}{'ms/step':>9}{'share':>8}",
        ]
        for name, share in self.kernels.items():
            time = share.milliseconds
            lines.append(f"  {name:42}{share.launches:9.0f}{time:9.3f}{time / total:8.1%}")
        return "\n".join(lines)


def _short(name: str) -> str:
    """Without its namespace, template arguments and parameters."""
    found = re.search(r"(\w+)[<(]", name.replace("(anonymous namespace)", ""))
    return name if found is None else found[1]


def compare(work: Workload, steps: int) -> Result:
    contender = contenders.fused(work)
    measure.checked_error(work, contender, "moefuse")
    return Result(work.shape, work.distribution, shares(contender.step, steps, work.x.device))


def shares(step: Callable[[], object], steps: int, device: torch.device) -> dict[str, Share]:
    measure.milliseconds_per_call(step, steps, device)  # to reach its clock
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(steps):
            step()
        torch.cuda.synchronize(device)

    times = defaultdict(list)
    for event in profiler.events():
        if event.device_type.name == "CUDA":
            times[_short(event.name)].append(event.device_time / 1e3)
    longest_first = sorted(times.items(), key=lambda item: -sum(item[1]))
    return {name: Share(len(own) / steps, sum(own) / steps) for name, own in longest_first}
