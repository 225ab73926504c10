"""The layers, for rows already sorted by expert.

Expert e owns the next counts[e] rows. Rows past sum(counts) are never read, and are zero in every
result. This module does what only PyTorch knows of: leading dimensions, autocast and grad mode.
The library checks everything else.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from moefuse import _operators
from moefuse.activations import Activation, ClampedGeGLU, SwiGLU

Counts = Tensor | Sequence[int]


def grouped_linear(
    x: Tensor,
    w: Tensor,
    counts: Counts,
    bias: Tensor | None = None,
    *,
    bias_scale: Tensor | None = None,
) -> Tensor:
    """y[r] = w[e] @ x[r] + bias_scale[r] * bias[e], where e is the expert of row r.

    Args:
        x: [..., in].
        w: [E, out, in], with either of the last two dimensions contiguous.
        counts: [E], an int32 or int64 tensor on any device, or a list.
        bias: [E, out].
        bias_scale: one value per row, of any floating type. Absent means 1.

    Returns:
        [..., out].
    """
    _check_tensors({"x": x, "w": w}, {"bias": bias, "bias_scale": bias_scale})
    y: Tensor = _operators.grouped_linear(
        _autocast(_flatten(x)),
        _autocast(w),
        _counts_tensor(counts, x),
        None if bias is None else _autocast(bias),
        _per_row("bias_scale", bias_scale, x),
    )
    return _unflatten(y, x)


def grouped_mlp(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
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
        w1: [E, 2F, H], with either of the last two dimensions contiguous.
        w2: [E, H, F], likewise.
        counts: [E], an int32 or int64 tensor on any device, or a list.
        probs: one value per row, of any floating type. Absent means 1.
        b1: [E, 2F].
        b2: [E, H].
        bias_scale: like probs. Pass probs here too to weight the whole expert output by it.
        activation: f, and where gate and up lie in w1 and b1.

    Returns:
        [..., H].
    """
    _check_tensors(
        {"x": x, "w1": w1, "w2": w2}, {"probs": probs, "b1": b1, "b2": b2, "bias_scale": bias_scale}
    )
    # Tuples here and in activations.py: torch.compile cannot trace a union on PyTorch 2.10.
    if not isinstance(activation, (SwiGLU, ClampedGeGLU)):
        raise TypeError(f"activation: expected SwiGLU() or ClampedGeGLU(), got {activation!r}")
    keep_z = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (x, w1, w2, probs, b1)
    )
    y, _ = _operators.grouped_mlp(
        _autocast(_flatten(x)),
        _autocast(w1),
        _autocast(w2),
        _counts_tensor(counts, x),
        _per_row("probs", probs, x),
        None if b1 is None else _autocast(b1),
        None if b2 is None else _autocast(b2),
        _per_row("bias_scale", bias_scale, x),
        *activation._settings(),
        keep_z,
    )
    return _unflatten(y, x)


def _check_tensors(required: dict[str, Tensor], optional: dict[str, Tensor | None]) -> None:
    """Refuses what would never reach the library: PyTorch dispatches on layouts and devices."""
    x = required["x"]
    given = {name: tensor for name, tensor in optional.items() if tensor is not None}
    for name, tensor in {**required, **given}.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided:
            raise TypeError(f"{name}: expected a dense tensor, got {tensor.layout}")
        if tensor.device != x.device:
            raise ValueError(f"{name}: expected device {x.device}, as x, got {tensor.device}")
        if forward_ad.unpack_dual(tensor).tangent is not None:  # an operator would drop it
            raise NotImplementedError(f"{name}: moefuse has no forward-mode derivatives")
    if not (x.is_cuda or x.is_cpu or x.is_meta):
        raise ValueError(f"x: expected a CPU or CUDA tensor, got device {x.device}")


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and not tensor.is_meta
    if eligible and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _flatten(x: Tensor) -> Tensor:
    if x.ndim == 0:
        raise ValueError("x: expected shape [..., columns], got []")
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _unflatten(y: Tensor, x: Tensor) -> Tensor:
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[-1])


def _per_row(name: str, values: Tensor | None, x: Tensor) -> Tensor | None:
    """Takes the leading shape of x or its flat form, either of them also as a column."""
    if values is None:
        return None
    leading = tuple(x.shape[:-1])
    rows = math.prod(leading)
    if tuple(values.shape) not in (leading, (*leading, 1), (rows,), (rows, 1)):
        raise ValueError(
            f"{name}: expected shape {list(leading)}, one value per row of x, "
            f"got {list(values.shape)}"
        )
    return values if values.ndim == 1 else values.reshape(rows)


def _counts_tensor(counts: Counts, x: Tensor) -> Tensor:
    if not isinstance(counts, Tensor):
        try:
            return torch.tensor(counts, device="cpu")
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise TypeError(
                f"counts: expected a tensor or a list of ints, got {counts!r}"
            ) from error
    if counts.is_meta and not x.is_meta:
        raise ValueError(f"counts: expected device cpu or {x.device}, got meta")
    return counts if counts.is_cpu else counts.to(x.device)
