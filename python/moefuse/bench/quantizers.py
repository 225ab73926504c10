"""The bandwidth of moefuse.quantize beside that of a copy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import moefuse
from moefuse.bench import measure
from moefuse.bench.workload import ROW_AND_WEIGHT_FORMATS, Shape, Workload

_COPY = "copy of x"


@dataclass(frozen=True)
class Result:
    shape: Shape
    counts: str
    bandwidths: dict[str, float]
    """Bytes read and written, in GB/s. NVFP4 reads its input twice: first for its amax."""

    def __str__(self) -> str:
        lines = [f"{self.shape}, {self.counts} counts", f"  {'':42}{'GB/s':>8}{'of copy':>9}"]
        for name, bandwidth in self.bandwidths.items():
            lines.append(f"  {name:42}{bandwidth:8.0f}{bandwidth / self.bandwidths[_COPY]:9.0%}")
        return "\n".join(lines)


def _cases(work: Workload) -> Iterator[tuple[str, Tensor, str, dict[str, Any]]]:
    """A label, and the arguments of quantize: for the formats of the workload's recipe."""
    x, w1, recipe = work.x.detach(), work.w1.detach(), work.recipe or moefuse.FP8Block()
    by_counts = {"counts": torch.tensor(work.counts, device=x.device)}
    rows, weights = ROW_AND_WEIGHT_FORMATS[type(recipe)]
    options = {"power_of_two": recipe.power_of_two} if isinstance(recipe, moefuse.FP8Block) else {}
    for label, tensor, format, groups in (
        ("x", x, rows, {}),
        ("x by counts", x, rows, by_counts),
        ("w1", w1, weights, {}),
    ):
        for way in ("rowwise", "columnwise"):
            arguments = {**options, **groups, "columnwise": way == "columnwise"}
            yield f"{label}, {format}, {way}", tensor, format, arguments
    if rows == "nvfp4":
        stochastic, hadamard = {"stochastic_rounding": True}, {"columnwise": True, "hadamard": True}
        yield "x by counts, nvfp4, stochastic", x, rows, by_counts | stochastic
        yield "x by counts, nvfp4, Hadamard", x, rows, by_counts | hadamard
        yield "x by counts, nvfp4, both", x, rows, by_counts | hadamard | stochastic


def compare(work: Workload, trials: int, steps: int, progress: measure.Progress) -> Result:
    x = work.x.detach()
    calls: dict[str, Callable[[], object]] = {_COPY: partial(torch.empty_like(x).copy_, x)}
    moved = {_COPY: 2 * x.nbytes}
    for name, tensor, format, arguments in _cases(work):
        calls[name] = call = partial(moefuse.quantize, tensor, format, **arguments)
        result = call()
        reads = 1 if result.amax is None else 2
        moved[name] = reads * tensor.nbytes + result.data.nbytes + result.scales.nbytes
    runs = {name: measure.without_host_time(call, steps, x.device) for name, call in calls.items()}
    times = measure.median_times(runs, x.device, trials, 1, progress)
    bandwidths = {name: steps * moved[name] / time / 1e6 for name, time in times.items()}
    return Result(work.shape, work.distribution, bandwidths)
