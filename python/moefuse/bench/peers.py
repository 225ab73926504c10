"""moefuse's training step beside its peers'."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from moefuse.bench import contenders, measure
from moefuse.bench.contenders import Contender
from moefuse.bench.routed_workload import RoutedShape
from moefuse.bench.workload import Shape, Workload


@dataclass(frozen=True)
class Timing:
    milliseconds: float
    tflops: float
    speedup: float
    """How many times as fast moefuse is."""
    kept_mib: float | None = None
    peak_mib: float | None = None


@dataclass(frozen=True)
class Result:
    shape: Shape | RoutedShape
    counts: str
    """How they are distributed. For tokens, which are routed, what is done with them."""
    error: float
    timings: dict[str, Timing]

    @property
    def setting(self) -> str:
        return f"{self.counts} counts" if isinstance(self.shape, Shape) else self.counts

    def __str__(self) -> str:
        lines = [
            f"{self.shape}, {self.setting} (error against FP64: {self.error:.1e})",
            f"  {'':12}{'ms/step':>9}{'TFLOP/s':>10}{'moefuse is':>12}"
            f"{'MiB kept':>10}{'at peak':>9}",
        ]
        for name, timing in self.timings.items():
            kept, peak = (
                "-" if mib is None else f"{mib:.0f}" for mib in (timing.kept_mib, timing.peak_mib)
            )
            lines.append(
                f"  {name:12}{timing.milliseconds:9.3f}{timing.tflops:10.3g}"
                f"{timing.speedup:11.2f}x{kept:>10}{peak:>9}"
            )
        return "\n".join(lines)


def timings(milliseconds: Mapping[str, float], operations: int) -> dict[str, Timing]:
    return {
        name: Timing(time, operations / time / 1e9, time / milliseconds["moefuse"])
        for name, time in milliseconds.items()
    }


def time_field(
    field: Mapping[str, Contender],
    operations: int,
    device: torch.device,
    trials: int,
    steps: int,
    progress: measure.Progress,
) -> dict[str, Timing]:
    for name, contender in field.items():
        progress(f"preparing {name}")
        contender.step()
    calls = {name: contender.step for name, contender in field.items()}
    results = timings(measure.median_times(calls, device, trials, steps, progress), operations)
    for name, contender in field.items():
        if contender.forward is not None and device.type == "cuda":
            results[name] = replace(
                results[name],
                kept_mib=measure.kept_bytes(contender.forward, device) / 2**20,
                peak_mib=measure.peak_bytes(contender.step, device) / 2**20,
            )
    return results


def compare(
    work: Workload, peers: Sequence[str], trials: int, steps: int, progress: measure.Progress
) -> Result:
    field = {"moefuse": contenders.fused(work)}
    error = measure.checked_error(work, field["moefuse"], "moefuse")
    field |= {peer: contenders.PEERS[peer](work) for peer in peers}
    results = time_field(field, work.shape.operations, work.x.device, trials, steps, progress)
    return Result(work.shape, work.distribution, error, results)
