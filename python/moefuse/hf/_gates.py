"""Which of moefuse's activations a module of experts computes between its two GEMMs.

A gate is arbitrary Python, and configs mislead: gpt-oss reports SiLU. So it is run, and is taken for
an activation only if values and gradients agree with that one's kernel.

What is run is a stand-in, rebuilt from a `Description` of the module's plain attributes. A gate that
uses anything else, such as a parameter or the config, fails on it and stays unknown. The answer thus
follows from the description alone. It can be remembered by it, and torch.compile guards on it.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from functools import lru_cache, partial
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn.utils.parametrize import type_before_parametrizations

from moefuse import _autograd
from moefuse.activations import Activation, ClampedGeGLU, GeGLU, ReLU2, SwiGLU

Gate = Callable[[Tensor], Tensor]
Description = tuple[type[nn.Module], tuple[tuple[str, Any], ...], tuple[tuple[str, Any], ...]]
"""A module's class, its attributes, and the descriptions of its submodules."""

_KINDS: tuple[Callable[..., Activation], ...] = (SwiGLU, ClampedGeGLU, GeGLU, ReLU2)
_OF_ANY_MODULE = frozenset(vars(nn.Module())) - {"training"}


class _Opaque:
    """The class stands for a value that a description cannot hold. Any use of its instance fails."""

    def __bool__(self) -> bool:
        raise TypeError("not described")

    def __eq__(self, other: object) -> bool:
        raise TypeError("not described")


def gate_of(module: Any) -> Gate:
    return module._apply_gate if module.has_gate else module.act_fn  # type: ignore[no-any-return]


def recognize(module: Any) -> Activation | None:
    width = module.down_proj.shape[1 if module.is_transposed else 2]
    found = _recognize(_describe(module), type(module)._apply_gate, guard_scalar(width))
    return _KINDS[found[0]](*found[1:]) if found else None


def _describe(module: nn.Module) -> Description:
    attributes = [
        (name, _plain(value)) for name, value in vars(module).items() if name not in _OF_ANY_MODULE
    ]
    attributes += [(name, _Opaque) for name in (*module._parameters, *module._buffers)]
    children = []
    for name, child in module._modules.items():
        if child is None or name == "parametrizations":  # which peft adds anew in each call
            continue
        if child._forward_hooks or child._forward_pre_hooks:
            attributes.append((name, _Opaque))
        else:
            children.append((name, _describe(child)))
    return type_before_parametrizations(module), tuple(attributes), tuple(children)


def _plain(value: Any) -> Any:
    if isinstance(value, (int, float)):
        return guard_scalar(value)
    if value is None or isinstance(value, (str, FunctionType, BuiltinFunctionType)):
        return value
    return value if isinstance(value, partial) and not value.args else _Opaque


def _stand_in(description: Description) -> nn.Module:
    kind, attributes, children = description
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    vars(module).update((name, _Opaque() if own is _Opaque else own) for name, own in attributes)
    module._modules.update((name, _stand_in(child)) for name, child in children)
    return module


def _recognize(description: Description, apply_gate: object, width: int) -> tuple[Any, ...]:
    """The index of a kind and its fields, or nothing. torch.compile runs it, and does not trace it."""
    return _remembered(description, apply_gate, width)


_recognize._dynamo_marked_constant = True  # type: ignore[attr-defined]


@lru_cache(maxsize=1024)
def _remembered(description: Description, _apply_gate: object, width: int) -> tuple[Any, ...]:
    # A new thread is free of the caller's autocast, checkpointing, dispatch modes and no_grad.
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(_probe, description, width).result()
    return () if found is None else (_KINDS.index(type(found)), *astuple(found))  # type: ignore[call-overload]


def _probe(description: Description, width: int) -> Activation | None:
    try:
        module = _stand_in(description)
        gate = gate_of(module)
        candidates = _gated_candidates(gate, width) if module.has_gate else [ReLU2()]
        return next((own for own in candidates if _agrees(gate, own, width)), None)
    except Exception:  # of any kind, from a gate that needs more than the stand-in has
        return None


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
    ups = torch.tensor([0, small, huge], dtype=torch.float64, device="cpu")[:, None].expand(-1, width)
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
