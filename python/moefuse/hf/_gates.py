"""Which of moefuse's activations a module of experts computes between its two GEMMs.

A gate is arbitrary Python, and configs mislead: gpt-oss reports SiLU. So it is run, on a stand-in
for its module, and is taken for an activation only if values and gradients agree with that one's
kernel. A gate that uses a tensor of its own fails on the stand-in, and stays unknown.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moefuse import _autograd
from moefuse.activations import Activation, ClampedGeGLU, GeGLU, ReLU2, SwiGLU
from moefuse.hf._stand_in import Facts, Needs, read_fact, stand_in

Gate = Callable[[Tensor], Tensor]
Finding = tuple[Any, ...]
"""In constants, for torch.compile: "needs" and a path, the name of an activation and its fields, or
"unknown"."""

_KINDS: dict[str, Callable[..., Activation]] = {
    kind.__name__: kind for kind in (SwiGLU, ClampedGeGLU, GeGLU, ReLU2)
}


def gate_of(module: Any) -> Gate:
    return module._apply_gate if module.has_gate else module.act_fn  # type: ignore[no-any-return]


def norms_results(module: Any) -> bool:
    """Whether each expert's result is normed before probs weigh it, which no fused step does."""
    return bool(getattr(module, "has_post_expert_norm", False))


def recognize(module: Any, width: int) -> Activation | None:
    """The activation to fuse, if any. `width` is F."""
    if norms_results(module):
        return None
    facts: Facts = ()
    width = int(guard_scalar(width))
    while (finding := _find(facts, width))[0] == "needs":
        facts = (*facts, (finding[1:], read_fact(module, finding[1:])))
    return None if finding[0] == "unknown" else _KINDS[finding[0]](*finding[1:])


def _find(facts: Facts, width: int) -> Finding:
    return _remembered(facts, width)


torch.compiler.assume_constant_result(_find)  # which would trace through a cache


@lru_cache(maxsize=4096)
def _remembered(facts: Facts, width: int) -> Finding:
    # A new thread is free of the caller's autocast, checkpointing, dispatch modes and no_grad.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_probe, facts, width).result()


def _probe(facts: Facts, width: int) -> Finding:
    module = stand_in(facts)
    try:
        gate = gate_of(module)
        for candidate in _gated_candidates(gate, width) if module.has_gate else [ReLU2()]:
            if _agrees(gate, candidate, width):
                return type(candidate).__name__, *astuple(candidate)  # type: ignore[call-overload]
    except Needs as needs:
        return "needs", *needs.args
    except Exception:  # of any kind, from a gate that needs more than a stand-in can give
        pass
    return ("unknown",)


def _gated_candidates(gate: Gate, width: int) -> Iterator[Activation]:
    for interleave in (None, 1):
        yield SwiGLU(interleave)
        yield GeGLU(interleave)
        if (clamped := _fit_clamp(gate, width, interleave)) is not None:
            yield clamped


def _fit_clamp(gate: Gate, width: int, interleave: int | None) -> ClampedGeGLU | None:
    """The only one that the gate can be. While gate is below the limit, it is linear in up until
    that is clamped, with a slope of gate * sigmoid(alpha * gate)."""
    small, huge = 0.25, 1e30
    ups = torch.tensor([0, small, huge], dtype=torch.float64, device="cpu")[:, None].expand(
        -1, width
    )
    z = torch.stack([torch.full_like(ups, small), ups], dim=2 if interleave else 1).flatten(1)
    at_zero, at_small, at_huge = gate(z)[:, 0].double()
    slope = (at_small - at_zero) / small
    fitted = (at_huge - at_zero) / slope, (slope / small).logit() / small, at_zero / slope
    limit, alpha, offset = (round(float(value), 4) for value in fitted)
    if not (limit > 0 and math.isfinite(alpha) and math.isfinite(offset)):
        return None
    return ClampedGeGLU(limit if limit < huge / 2 else math.inf, alpha, offset, interleave)


def _agrees(gate: Gate, activation: Activation, width: int) -> bool:
    """On rows of all magnitudes from 1/16 to 2^20, so that a clamp shows wherever it is."""
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    magnitudes = torch.logspace(-4, 20, 49, base=2, dtype=torch.float32, device="cpu")[:, None]
    z, dh = (magnitudes * draw(49, activation.inputs * width)).requires_grad_(), draw(49, width)

    def results(h: Tensor) -> tuple[Tensor, ...]:
        return h.detach(), *torch.autograd.grad(h, z, dh)

    theirs = results(gate(z.clone()))  # which it may overwrite
    ours = results(_autograd.activation(z, None, width, *activation._settings()))
    return all(
        bool(((one - other).norm(dim=1) <= 1e-5 * other.norm(dim=1) + 1e-30).all())
        for one, other in zip(theirs, ours, strict=True)
    )
