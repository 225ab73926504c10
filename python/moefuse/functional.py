"""The layers, for rows already sorted by expert.

Expert e owns the next counts[e] rows. Rows past sum(counts) are never read, and are zero in every
result. This module checks what the library cannot see; the library checks everything else.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import ParameterList

from moefuse import _autograd, _inputs
from moefuse._inputs import Counts
from moefuse.activations import Activation, SwiGLU

ExpertWeights = Tensor | Sequence[Tensor] | ParameterList
"""[E, out, in], or a list of E matrices at any addresses."""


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
) -> Tensor:
    """y[r] = w[e] @ x[r] + bias_scale[r] * bias[e], where e is the expert of row r.

    Args:
        x: [..., in].
        w: [E, out, in] or a list of E matrices, with either of the last two dimensions contiguous.
        counts: [E], an int32 or int64 tensor on any device, or a list.
        bias: [E, out].
        bias_scale: one value per row, of any floating type. Absent means 1.

    Returns:
        [..., out].
    """
    _inputs.check_x("x", x)
    dtype = _inputs.autocast_dtype(_inputs.device_kind(x))
    y: Tensor = _autograd.linear(
        _inputs.cast(_inputs.flatten(x), dtype),
        _inputs.counts_tensor("counts", counts, x),
        _bias("bias", bias, x, dtype),
        _inputs.per_row("bias_scale", bias_scale, x),
        _weights("w", "[E, out, in]", w, x, dtype),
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
) -> Tensor:
    """y[r] = w2[e] @ (probs[r] * f(w1[e] @ x[r] + b1[e])) + bias_scale[r] * b2[e].

    Args:
        x: [..., H].
        w1: [E, 2F, H] or a list of E matrices, with either of the last two dimensions contiguous;
            or a GateUp. Without a gate it is [E, F, H].
        w2: [E, H, F], or a list likewise.
        counts: [E], an int32 or int64 tensor on any device, or a list.
        probs: one value per row, of any floating type. Absent means 1.
        b1: [E, 2F], or [E, F] without a gate.
        b2: [E, H].
        bias_scale: like probs. Pass probs here too to weight the whole expert output by it.
        activation: f, and where gate and up lie in w1 and b1.

    Returns:
        [..., H].
    """
    _inputs.check_x("x", x)
    if not isinstance(activation, Activation):
        raise TypeError(
            f"activation: expected SwiGLU(), ClampedGeGLU(), GeGLU() or ReLU2(), got {activation!r}"
        )
    dtype = _inputs.autocast_dtype(_inputs.device_kind(x))
    if isinstance(w1, GateUp):
        first = _weights("w1.gate", "[E, F, H]", w1.gate, x, dtype)
        up = _weights("w1.up", "[E, F, H]", w1.up, x, dtype)
    else:
        layout = "[E, 2F, H]" if activation.inputs == 2 else "[E, F, H]"
        first, up = _weights("w1", layout, w1, x, dtype), []
    second = _weights("w2", "[E, H, F]", w2, x, dtype)
    probs, b1 = _inputs.per_row("probs", probs, x), _bias("b1", b1, x, dtype)
    y, _ = _autograd.mlp(
        _autograd.needs_z(x, probs, b1, *first, *up, *second),
        _inputs.cast(_inputs.flatten(x), dtype),
        _inputs.counts_tensor("counts", counts, x),
        probs,
        b1,
        _bias("b2", b2, x, dtype),
        _inputs.per_row("bias_scale", bias_scale, x),
        first,
        up,
        second,
        *activation._settings(),
    )
    return _inputs.unflatten(y, x)


def _bias(name: str, bias: Tensor | None, x: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    if bias is None:
        return None
    _inputs.check_tensor(name, bias, x)
    return _inputs.cast(bias, dtype)


def _weights(
    name: str, layout: str, weights: ExpertWeights, x: Tensor, dtype: torch.dtype | None
) -> list[Tensor]:
    if isinstance(weights, Tensor):
        _inputs.check_tensor(name, weights, x)
        if weights.ndim <= 2:  # or it would pass for a list of one matrix
            raise ValueError(f"{name}: expected shape {layout}, got {list(weights.shape)}")
        return [_inputs.cast(weights, dtype)]

    if not isinstance(weights, (list, tuple, ParameterList)) or isinstance(weights, GateUp):
        raise TypeError(
            f"{name}: expected a tensor or a list of matrices, got {type(weights).__name__}"
        )
    if len(weights) == 0:
        raise ValueError(f"{name}: expected a matrix for each expert, got an empty list")
    matrices, device = list(weights), x.device
    for index, matrix in enumerate(matrices):
        is_dense = isinstance(matrix, Tensor) and matrix.layout == torch.strided
        if not is_dense or matrix.device != device or matrix.ndim != 2:
            _inputs.check_tensor(f"{name}[{index}]", matrix, x)
            raise ValueError(f"{name}[{index}]: expected a matrix, got shape {list(matrix.shape)}")
    return matrices if dtype is None else [_inputs.cast(matrix, dtype) for matrix in matrices]
