"""The layers. This module checks what the library cannot see; the library checks everything else.

The grouped ones take rows already sorted by expert: expert e owns the next counts[e]. Rows past
sum(counts) are never read, and are zero in every result. `moe` takes tokens, and sorts them itself.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse import _autograd, _inputs, _layouts, _passes, _weights, recipes
from moefuse._inputs import Counts
from moefuse._layouts import Weights
from moefuse._weights import ExpertWeights
from moefuse.activations import Activation, SwiGLU, check_activation
from moefuse.recipes import Recipe


class GateUp(NamedTuple):
    """A `w1` whose gate and up projections are separate, [E, F, H] each. They are read in place."""

    gate: ExpertWeights
    up: ExpertWeights


def grouped_linear(
    x: Tensor,
    w: ExpertWeights,
    counts: Counts,
    bias: Tensor | None = None,
    *,
    bias_scale: Tensor | None = None,
    recipe: Recipe | None = None,
) -> Tensor:
    """y[r] = w[e] @ x[r] + bias_scale[r] * bias[e], where e is the expert of row r.

    Args:
        x: [..., in].
        w: [E, out, in] or a list of E matrices, with either of the last two dimensions contiguous.
            Under a recipe it may be quantized.
        counts: [E], an int32 or int64 tensor on any device, or a list.
        bias: [E, out].
        bias_scale: one value per row, of any floating type. Absent means 1.
        recipe: in what the GEMMs multiply. Absent means that of `moefuse.autocast`, if any.

    Returns:
        [..., out].
    """
    _inputs.check_x("x", x)
    dtype = _inputs.autocast_dtype(_inputs.device_kind(x))
    weights = _weights.leaves("w", "[E, out, in]", w, x, dtype)
    y, *_ = _autograd.linear(
        _autograd.any_trained(*weights),
        _inputs.cast(_inputs.flatten(x), dtype),
        _inputs.counts_tensor("counts", counts, x),
        _bias("bias", bias, x, dtype),
        _inputs.per_row("bias_scale", bias_scale, x),
        weights,
        recipes.number(recipes.resolve(recipe)),
    )
    return _inputs.unflatten(y, x)


def grouped_mlp(
    x: Tensor,
    w1: ExpertWeights | GateUp,
    w2: ExpertWeights,
    counts: Counts,
    probs: Tensor | None = None,
    *,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    bias_scale: Tensor | None = None,
    activation: Activation = SwiGLU(),  # noqa: B008  # frozen
    recipe: Recipe | None = None,
) -> Tensor:
    """y[r] = w2[e] @ (probs[r] * f(w1[e] @ x[r] + b1[e])) + bias_scale[r] * b2[e].

    Args:
        x: [..., H].
        w1: [E, 2F, H] or a list of E matrices, with either of the last two dimensions contiguous;
            or a GateUp. Without a gate it is [E, F, H].
        w2: [E, H, F], or a list likewise. Under a recipe either may be quantized.
        counts: [E], an int32 or int64 tensor on any device, or a list.
        probs: one value per row, of any floating type. Absent means 1.
        b1: [E, 2F], or [E, F] without a gate.
        b2: [E, H].
        bias_scale: like probs. Pass probs here too to weight the whole expert output by it.
        activation: f, and where gate and up lie in w1 and b1.
        recipe: in what the GEMMs multiply. Absent means that of `moefuse.autocast`, if any.

    Returns:
        [..., H].
    """
    _inputs.check_x("x", x)
    dtype = _inputs.autocast_dtype(_inputs.device_kind(x))
    first, up, second = _mlp_weights(x, w1, w2, activation, dtype)
    probs, b1 = _inputs.per_row("probs", probs, x), _bias("b1", b1, x, dtype)
    keep_x = _autograd.any_trained(*first, *up)
    y, *_ = _autograd.mlp(
        keep_x,
        keep_x or _autograd.any_trained(x, probs, b1, *second),
        _inputs.cast(_inputs.flatten(x), dtype),
        _inputs.counts_tensor("counts", counts, x),
        probs,
        b1,
        _bias("b2", b2, x, dtype),
        _inputs.per_row("bias_scale", bias_scale, x),
        first,
        up,
        second,
        recipes.number(recipes.resolve(recipe)),
        *activation._settings(),
    )
    return _inputs.unflatten(y, x)


def moe(
    x: Tensor,
    w1: ExpertWeights | GateUp,
    w2: ExpertWeights,
    expert_ids: Tensor,
    probs: Tensor | None,
    *,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    activation: Activation = SwiGLU(),  # noqa: B008  # frozen
    recipe: Recipe | None = None,
) -> Tensor:
    """y[t] = the sum over k of probs[t, k] * (w2[e] @ f(w1[e] @ x[t] + b1[e]) + b2[e]),
    where e = expert_ids[t, k].

    Args:
        x: [..., H], tokens in any order.
        expert_ids: [..., K], int32 or int64. An id of E or -1 skips its slot.
        probs: [..., K], of any floating type. None means 1.
        w1, w2, b1, b2, activation, recipe: as for `grouped_mlp`.

    Returns:
        [..., H].
    """
    inputs = moe_inputs(x, w1, w2, expert_ids, probs, b1, b2, activation, recipe)
    return _inputs.unflatten(run_moe(inputs), x)


def describe_moe(
    x: Tensor,
    w1: ExpertWeights | GateUp,
    w2: ExpertWeights,
    expert_ids: Tensor,
    probs: Tensor | None,
    *,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    activation: Activation = SwiGLU(),  # noqa: B008  # frozen
    recipe: Recipe | None = None,
) -> str:
    """Which kernels `moe` runs on the same arguments, and why."""
    return check_moe(moe_inputs(x, w1, w2, expert_ids, probs, b1, b2, activation, recipe))


def run_moe(inputs: Sequence[Any], slot_capacity: int = 0) -> Tensor:
    x, _ids, probs, b1, _b2, first, up, second, *_ = inputs
    keep_z = _autograd.any_trained(x, probs, b1, *first, *up, *second)
    return _autograd.moe(keep_z, *inputs, slot_capacity)[0]


def check_moe(inputs: Sequence[Any]) -> str:
    """Raises what run_moe() would, but for bad ids. Otherwise tells which kernels it would run."""
    read = map(_layouts.read_forward, inputs[5:8])
    return _passes.moe_configuration(*inputs[:5], *read, *inputs[8:], 0)


def moe_inputs(
    x: Tensor,
    w1: ExpertWeights | GateUp,
    w2: ExpertWeights,
    expert_ids: Tensor,
    probs: Tensor | None,
    b1: Tensor | None,
    b2: Tensor | None,
    activation: Activation,
    recipe: Recipe | None,
) -> tuple[Any, ...]:
    """Those of the operator: x, ids, probs, two biases, three lists of leaves, and settings."""
    _inputs.check_x("x", x)
    dtype = _inputs.autocast_dtype(_inputs.device_kind(x))
    return (
        _inputs.cast(_inputs.flatten(x), dtype),
        _inputs.per_slot("expert_ids", expert_ids, x),
        None if probs is None else _inputs.per_slot("probs", probs, x),
        _bias("b1", b1, x, dtype),
        _bias("b2", b2, x, dtype),
        *_mlp_weights(x, w1, w2, activation, dtype),
        recipes.number(recipes.resolve(recipe)),
        *activation._settings(),
    )


def _mlp_weights(
    x: Tensor,
    w1: ExpertWeights | GateUp,
    w2: ExpertWeights,
    activation: Activation,
    dtype: torch.dtype | None,
) -> tuple[Weights, Weights, Weights]:
    """The leaves of w1 or its gate, of its up projection if that is apart, and of w2."""
    check_activation(activation)
    if isinstance(w1, GateUp):
        first = _weights.leaves("w1.gate", "[E, F, H]", w1.gate, x, dtype)
        up = _weights.leaves("w1.up", "[E, F, H]", w1.up, x, dtype)
        _weights.require_gate_and_up(first, up)
    else:
        layout = "[E, 2F, H]" if activation.inputs == 2 else "[E, F, H]"
        first, up = _weights.leaves("w1", layout, w1, x, dtype), []
    return first, up, _weights.leaves("w2", "[E, H, F]", w2, x, dtype)


def _bias(name: str, bias: Tensor | None, x: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    if bias is None:
        return None
    _inputs.check_tensor(name, bias, x)
    return _inputs.cast(_inputs.own_experts(name, bias), dtype)
