"""A step's error, time and memory."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping

import torch

from moefuse.bench.contenders import Contender, scaled_swiglu
from moefuse.bench.workload import Workload

ERROR_LIMITS = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}


def worst_error(work: Workload, contender: Contender) -> float:
    """The largest relative L2 error against FP64, over experts, y and the four gradients."""
    y, dx, dw1, dw2, dprobs = (result.detach() for result in contender.step())

    def errors() -> Iterator[torch.Tensor]:
        end = 0
        for expert, count in enumerate(work.counts):
            rows = slice(end, end := end + count)
            own = work.x[rows], work.w1[expert], work.w2[expert], work.probs[rows]
            x, w1, w2, probs = leaves = [part.detach().double().requires_grad_() for part in own]
            exact_y = scaled_swiglu(x @ w1.T, probs) @ w2.T
            exact = exact_y.detach(), *torch.autograd.grad(exact_y, leaves, work.dy[rows].double())
            actual = y[rows], dx[rows], dw1[expert], dw2[expert], dprobs[rows]
            norms = [part.norm() for part in exact]
            # Each dprob is a sum whose terms may cancel, so a few rows alone set no fair scale.
            norms[-1] = (
                (exact[0] * work.dy[rows]).div(probs.detach()[:, None]).norm().maximum(norms[-1])
            )
            for got, wanted, norm in zip(actual, exact, norms, strict=True):
                yield (got - wanted).norm() / norm.clamp_min(1e-300)

    return torch.stack(list(errors())).max().item()  # NaN if any is


def kept_bytes(contender: Contender, device: torch.device) -> int | None:
    """GPU memory that the forward pass leaves allocated, beyond its inputs and y."""
    if contender.forward is None or device.type != "cuda":
        return None
    before = torch.cuda.memory_allocated(device)
    y = contender.forward()
    return torch.cuda.memory_allocated(device) - before - y.nbytes


def _milliseconds_per_step(contender: Contender, steps: int, device: torch.device) -> float:
    if device.type == "cpu":
        begin = time.perf_counter()
        for _ in range(steps):
            contender.step()
        return (time.perf_counter() - begin) * 1e3 / steps

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream = torch.cuda.current_stream(device)
    start.record(stream)
    for _ in range(steps):
        contender.step()
    end.record(stream)
    end.synchronize()
    return float(start.elapsed_time(end)) / steps


def median_times(
    contenders: Mapping[str, Contender],
    device: torch.device,
    trials: int,
    steps: int,
    progress: Callable[[str], None],
) -> dict[str, float]:
    """Milliseconds per step.

    A GPU at its power limit runs faster after a lighter load, so the contenders take turns trial
    by trial, forwards and backwards in alternation, after one round that does not count.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for trial in range(trials + 1):
        progress(f"trial {trial} of {trials}" if trial else "warming up")
        for name in reversed(times) if trial % 2 else times:
            times[name].append(_milliseconds_per_step(contenders[name], steps, device))
    return {name: statistics.median(values[1:]) for name, values in times.items()}
