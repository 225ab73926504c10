"""moefuse's training step beside its peers'."""

from collections.abc import Sequence
from dataclasses import dataclass

from moefuse.bench import contenders, measure
from moefuse.bench.workload import Shape, Workload


@dataclass(frozen=True)
class Timing:
    milliseconds: float
    tflops: float
    speedup: float
    """How many times as fast moefuse is."""
    kept_mib: float | None


@dataclass(frozen=True)
class Result:
    shape: Shape
    counts: str
    error: float
    timings: dict[str, Timing]

    def __str__(self) -> str:
        lines = [
            f"{self.shape}, {self.counts} counts (error against FP64: {self.error:.1e})",
            f"  {'':10}{'ms/step':>9}{'TFLOP/s':>10}{'moefuse is':>12}{'MiB kept':>10}",
        ]
        for name, timing in self.timings.items():
            kept = "-" if timing.kept_mib is None else f"{timing.kept_mib:.0f}"
            lines.append(
                f"  {name:10}{timing.milliseconds:9.2f}{timing.tflops:10.3g}"
                f"{timing.speedup:11.2f}x{kept:>10}"
            )
        return "\n".join(lines)


def compare(
    work: Workload, peers: Sequence[str], trials: int, steps: int, progress: measure.Progress
) -> Result:
    device = work.x.device
    field = {"moefuse": contenders.fused(work)}
    error = measure.checked_error(work, field["moefuse"], "moefuse")
    for peer in peers:
        progress(f"preparing {peer}")
        field[peer] = contenders.PEERS[peer](work)
        field[peer].step()
    calls = {name: contender.step for name, contender in field.items()}
    times = measure.median_times(calls, device, trials, steps, progress)

    timings = {}
    for name, time in times.items():
        kept = measure.kept_bytes(field[name], device)
        kept_mib = None if kept is None else kept / 2**20
        timings[name] = Timing(
            time, work.shape.operations / time / 1e9, time / times["moefuse"], kept_mib
        )
    return Result(work.shape, work.distribution, error, timings)
