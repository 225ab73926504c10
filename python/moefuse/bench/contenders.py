"""moefuse and its peers, each as a training step on one workload."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import moefuse
from moefuse.bench.workload import Workload


@dataclass(frozen=True)
class Contender:
    step: Callable[[], Sequence[Any]]
    """Returns y, then the gradients of the workload's inputs. Those of weights may be lists."""
    forward: Callable[[], Tensor] | None = None
    """None if the contender is a yardstick and no layer."""


def through_autograd(
    forward: Callable[[], Tensor], inputs: Sequence[Tensor], dy: Tensor
) -> Contender:
    def step() -> Sequence[Tensor]:
        y = forward()
        return y, *torch.autograd.grad(y, inputs, dy)

    return Contender(step, forward)


def swiglu(z: Tensor) -> Tensor:
    gate, up = z.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def scaled_swiglu(z: Tensor, probs: Tensor) -> Tensor:
    return (swiglu(z) * probs[:, None]).to(z.dtype)


def _grouped_mm_mlp(x: Tensor, w1: Tensor, w2: Tensor, probs: Tensor, ends: Tensor) -> Tensor:
    h = scaled_swiglu(torch._grouped_mm(x, w1.mT, ends), probs)
    return torch._grouped_mm(h, w2.mT, ends)


def fused(work: Workload) -> Contender:
    counts = torch.tensor(work.counts, device=work.x.device)
    return through_autograd(
        lambda: moefuse.grouped_mlp(
            work.x, work.w1, work.w2, counts, work.probs, recipe=work.recipe
        ),
        work.inputs,
        work.dy,
    )


def without_recipe(work: Workload) -> Contender:
    """moefuse in the compute type, as the other peers always are."""
    return fused(replace(work, recipe=None))


def eager(work: Workload, mlp: Callable[..., Tensor] = _grouped_mm_mlp) -> Contender:
    """torch._grouped_mm, SwiGLU times probs, torch._grouped_mm."""
    ends = torch.tensor(work.counts, device=work.x.device).cumsum(0, dtype=torch.int32)
    return through_autograd(lambda: mlp(*work.inputs, ends), work.inputs, work.dy)


def compiled(work: Workload) -> Contender:
    """The same under torch.compile, with static shapes."""
    return eager(work, torch.compile(_grouped_mm_mlp, dynamic=False, fullgraph=True))


def floor(work: Workload) -> Contender:
    """The six GEMMs alone, as torch.bmm on equal counts, with no activation."""
    x, dy = (rows.detach().unflatten(0, (work.shape.experts, -1)) for rows in (work.x, work.dy))
    w1, w2 = work.w1.detach(), work.w2.detach()
    dz = x @ w1.mT
    h = dy @ w2
    return Contender(lambda: (x @ w1.mT, h @ w2.mT, dy @ w2, dy.mT @ h, dz @ w1, dz.mT @ x))


def loop(work: Workload) -> Contender:
    """A loop over experts with weights of their own. On the CPU it is FP32, PyTorch's fastest."""

    def leaf(tensor: Tensor) -> Tensor:
        return tensor.detach().to(torch.float32 if tensor.is_cpu else tensor.dtype).requires_grad_()

    x, probs = leaf(work.x), leaf(work.probs)
    w1s, w2s = [leaf(w) for w in work.w1], [leaf(w) for w in work.w2]

    def forward() -> Tensor:
        experts = zip(x.split(work.counts), w1s, w2s, probs.split(work.counts), strict=True)
        return torch.cat([scaled_swiglu(rows @ w1.T, p) @ w2.T for rows, w1, w2, p in experts])

    return through_autograd(forward, [x, *w1s, *w2s, probs], work.dy.to(x.dtype))


PEERS: dict[str, Callable[[Workload], Contender]] = {
    "compiled": compiled,
    "eager": eager,
    "floor": floor,
    "loop": loop,
    "no-recipe": without_recipe,
}


def default_peers(device: torch.device, dtype: torch.dtype, has_recipe: bool) -> list[str]:
    """Without the loop on a GPU: it idles the card, and so speeds up whoever is timed next."""
    left_out = {"loop": device.type != "cpu", "no-recipe": not has_recipe}
    return [peer for peer in available_peers(device, dtype) if not left_out.get(peer)]


def available_peers(device: torch.device, dtype: torch.dtype) -> list[str]:
    if device.type == "cpu":
        return ["loop", "no-recipe"]
    # torch._grouped_mm has a kernel for BF16 alone.
    return list(PEERS) if dtype == torch.bfloat16 else ["floor", "loop", "no-recipe"]
