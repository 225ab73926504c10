"""The bandwidth of moefuse.quantize beside that of a copy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

import moefuse
from moefuse.bench import measure
from moefuse.bench.workload import Shape, Workload

_COPY = "copy of x"


@dataclass(frozen=True)
class Result:
    shape: Shape
    counts: str
    bandwidths: dict[str, float]
    """Bytes read and written, in GB/s."""

    def __str__(self) -> str:
        lines = [f"{self.shape}, {self.counts} counts", f"  {'':42}{'GB/s':>8}{'of copy':>9}"]
        for name, bandwidth in self.bandwidths.items():
            lines.append(f"  {name:42}{bandwidth:8.0f}{bandwidth / self.bandwidths[_COPY]:9.0%}")
        return "\n".join(lines)


def compare(work: Workload, trials: int, steps: int, progress: measure.Progress) -> Result:
    x, w1 = work.x.detach(), work.w1.detach()
    counts = torch.tensor(work.counts, device=x.device)
    power_of_two = (work.recipe or moefuse.FP8Block()).power_of_two
    calls: dict[str, Callable[[], object]] = {_COPY: partial(torch.empty_like(x).copy_, x)}
    moved = {_COPY: 2 * x.nbytes}
    for label, tensor, format, groups in (
        ("x", x, "fp8_1x128", None),
        ("x by counts", x, "fp8_1x128", counts),
        ("w1", w1, "fp8_128x128", None),
    ):
        for orientation in ("rowwise", "columnwise"):
            name = f"{label}, {format}, {orientation}"
            calls[name] = call = partial(
                moefuse.quantize,
                tensor,
                format,
                counts=groups,
                columnwise=orientation == "columnwise",
                power_of_two=power_of_two,
            )
            result = call()
            moved[name] = tensor.nbytes + result.data.nbytes + result.scales.nbytes
    runs = {name: measure.without_host_time(call, steps, x.device) for name, call in calls.items()}
    times = measure.median_times(runs, x.device, trials, 1, progress)
    bandwidths = {name: steps * moved[name] / time / 1e6 for name, time in times.items()}
    return Result(work.shape, work.distribution, bandwidths)
