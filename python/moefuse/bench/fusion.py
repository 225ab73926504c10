"""moefuse.ops fused, beside the same ops called one by one."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import moefuse
from moefuse import _operators
from moefuse.bench import measure
from moefuse.bench.contenders import Contender
from moefuse.bench.workload import Shape, Workload

_PATHS = ("fused", "unfused")
_WEIGHTS = ("packed", "discrete", "main_grad")  # the last are discrete, with FP32 main_grad
_COPY_BYTES = 2**29  # far beyond any cache
_SETTLING_STEPS = 10
_HOST_CALLS = 20

GPU_STEPS = 60
"""In a trial. A GPU's power control moves a trial of 20 by 2%, which is all that fusion gains."""


@dataclass(frozen=True)
class Timing:
    path: str
    weights: str
    forward_ms: float
    backward_ms: float
    step_ms: float
    host_us: float | None
    """How long a forward call takes to return. None on the CPU, where it does the work."""
    least_host_us: float | None
    """The same in the fastest trial. A shared machine's cores can change speed twofold."""


@dataclass(frozen=True)
class Bandwidths:
    """GB/s read and written, by the unfused activation's kernels and by a plain copy."""

    forward: float
    backward: float
    copy: float


@dataclass(frozen=True)
class Result:
    shape: Shape
    counts: str
    error: float
    timings: list[Timing]
    bandwidths: Bandwidths

    def __str__(self) -> str:
        lines = [
            f"{self.shape}, {self.counts} counts (error against FP64: {self.error:.1e})",
            f"  {'ms':20}{'forward':>9}{'backward':>10}{'step':>9}{'fused is':>10}"
            f"{'host us':>9}{'at best':>9}",
        ]
        fused = {row.weights: row.step_ms for row in self.timings if row.path == "fused"}
        for row in self.timings:
            host, best = (f"{us:.0f}" if us else "-" for us in (row.host_us, row.least_host_us))
            lines.append(
                f"  {row.weights:11}{row.path:9}{row.forward_ms:9.2f}{row.backward_ms:10.2f}"
                f"{row.step_ms:9.2f}{row.step_ms / fused[row.weights]:9.2f}x{host:>9}{best:>9}"
            )
        rates = self.bandwidths
        return "\n".join(
            [
                *lines,
                f"  discrete takes {fused['discrete'] / fused['packed']:.1%} of packed's time",
                f"  the unfused activation reaches {rates.forward / rates.copy:.0%} forward and "
                f"{rates.backward / rates.copy:.0%} backward of a copy's {rates.copy:.0f} GB/s",
            ]
        )


def _linear(packed: Tensor, layout: str) -> "moefuse.ops.GroupedLinear":
    experts, outputs, inputs = packed.shape
    op = moefuse.ops.GroupedLinear(
        experts,
        inputs,
        outputs,
        bias=False,
        device="meta",
        single_grouped_weight=layout == "packed",
        accumulate_into_main_grad=layout == "main_grad",
    )
    values = [packed] if layout == "packed" else [matrix.clone() for matrix in packed.detach()]
    for name, value in zip(dict(op.named_parameters()), values, strict=True):
        weight: Any = nn.Parameter(value.detach())
        if layout == "main_grad":
            weight.main_grad = torch.zeros_like(value, dtype=torch.float32)
        setattr(op, name, weight)
    return op


class _Layer:
    def __init__(self, work: Workload, mlp: "moefuse.ops.Sequential", path: str) -> None:
        self.work, self.mlp, self.path = work, mlp, path
        self.ops = tuple(mlp)
        self.counts = torch.tensor(work.counts, device=work.x.device)
        self.leaves = [work.x, work.probs, *mlp.parameters()]

    def forward(self) -> Any:
        x, probs, counts = self.work.x, self.work.probs, self.counts
        if self.path == "fused":
            return self.mlp(x, counts, probs, counts)
        fc1, activation, fc2 = self.ops
        return fc2(activation(fc1(x, counts), probs), counts)

    def backward(self, y: Tensor) -> Sequence[Any]:
        return torch.autograd.grad(y, self.leaves, self.work.dy, allow_unused=True)

    def results(self) -> Sequence[Any]:
        """Of one step, as a Contender gives them."""
        main_grads = [w.main_grad.zero_() for w in self.leaves if hasattr(w, "main_grad")]
        y = self.forward()
        dx, dprobs, *dws = self.backward(y)
        dws = main_grads or ([*dws[0], *dws[1]] if dws[0].ndim == 3 else dws)
        experts = self.work.shape.experts
        return y, dx, dws[:experts], dws[experts:], dprobs

    def time(self, steps: int) -> Sequence[float]:
        """Milliseconds forward, backward and in all."""
        # Uncounted steps first: the previous turn's load moves the clock more than fusion does.
        for _ in range(min(steps // 2, _SETTLING_STEPS)):
            self.backward(self.forward())
        stopwatch = measure.Stopwatch(self.work.x.device)
        stopwatch.mark()
        for _ in range(steps):
            y = self.forward()
            stopwatch.mark()
            self.backward(y)
            stopwatch.mark()
            del y
        laps = stopwatch.laps()
        forward, backward = sum(laps[::2]) / steps, sum(laps[1::2]) / steps
        return forward, backward, forward + backward

    def time_on_host(self) -> float:
        """Microseconds until a forward call returns, among several in a row."""
        torch.cuda.synchronize(self.work.x.device)
        times = []
        for _ in range(_HOST_CALLS):
            begin = time.perf_counter()
            y = self.forward()
            times.append(time.perf_counter() - begin)
            del y  # in training, the backward pass frees the graph
        return statistics.median(times) * 1e6

    def with_one_row_each(self) -> "_Layer":
        experts = self.work.shape.experts
        x, probs = (t[:experts].detach().requires_grad_() for t in (self.work.x, self.work.probs))
        return _Layer(
            replace(self.work, x=x, probs=probs, counts=[1] * experts), self.mlp, self.path
        )


def _host_times(layers: Sequence[_Layer], trials: int) -> list[list[float]]:
    """Each layer's, trial by trial. Rows make no difference, so few of them allow many trials."""
    small = [layer.with_one_row_each() for layer in layers]
    rounds = [[layer.time_on_host() for layer in small] for _ in range(10 * trials)]
    return [list(times) for times in zip(*rounds, strict=True)]


def _bandwidths(work: Workload, trials: int, steps: int) -> Bandwidths:
    device, width, probs = work.x.device, work.shape.expert_size, work.probs.detach()
    z = work.x.new_empty(len(work.x), 2 * width).normal_()
    dh = work.x.new_empty(len(work.x), width).normal_()
    inputs = z, probs, width, *moefuse.SwiGLU()._settings()
    forward = partial(_operators.scaled_activation, *inputs)
    backward = partial(_operators.scaled_activation_backward, dh, [True, True], *inputs)
    source, target = z.new_empty(2, _COPY_BYTES // z.itemsize).normal_()

    def copy() -> None:
        for _ in range(steps):
            target.copy_(source)

    calls = {
        "forward": measure.without_host_time(forward, steps, device),
        "backward": measure.without_host_time(backward, steps, device),
        "copy": copy,
    }
    moved = {
        "forward": z.nbytes + dh.nbytes + probs.nbytes,
        "backward": 2 * z.nbytes + dh.nbytes + 2 * probs.nbytes,
        "copy": 2 * _COPY_BYTES,
    }
    times = measure.median_times(calls, device, trials, 1, lambda _: None)
    return Bandwidths(**{name: moved[name] * steps / times[name] / 1e6 for name in calls})


def compare(work: Workload, trials: int, steps: int, progress: measure.Progress) -> Result:
    layers = {}
    for layout in _WEIGHTS:
        fc1, fc2 = _linear(work.w1, layout), _linear(work.w2, layout)
        mlp = moefuse.ops.Sequential(fc1, moefuse.ops.ScaledSwiGLU(), fc2)
        if not (report := mlp.fusion_report()).fused:
            raise ValueError(f"the MLP does not fuse:\n{report}")
        layers.update({(path, layout): _Layer(work, mlp, path) for path in _PATHS})
    error = max(
        measure.checked_error(work, Contender(layer.results), " ".join(key))
        for key, layer in layers.items()
    )

    turns = {key: partial(layer.time, steps) for key, layer in layers.items()}
    times = measure.medians_in_turns(turns, trials, progress)
    on_host = _host_times(list(layers.values()), trials) if work.x.is_cuda else []
    timings = []
    for index, (key, (forward, backward, step)) in enumerate(times.items()):
        host = (statistics.median(on_host[index]), min(on_host[index])) if on_host else (None, None)
        timings.append(Timing(*key, forward, backward, step, *host))
    progress("timing the activation")
    return Result(work.shape, work.distribution, error, timings, _bandwidths(work, trials, steps))
