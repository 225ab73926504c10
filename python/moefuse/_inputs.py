"""What only PyTorch knows of a layer's input: leading dimensions, autocast and forms of counts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Counts = Tensor | Sequence[int]

# What bad input raises. Checkpointing's signal to stop recomputing is none of these.
REFUSALS = (ValueError, TypeError, RuntimeError)

_CAST = (torch.float32, torch.bfloat16, torch.float16)


def check_x(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.layout is not torch.strided:
        check_tensor(name, x, x)
    if not (x.is_cuda or x.is_cpu or x.is_meta):
        raise ValueError(f"{name}: expected a CPU or CUDA tensor, got device {x.device}")
    if is_dtensor(x):
        raise TypeError(f"{name}: expected this rank's own tokens, got a DTensor; use to_local()")
    if x.ndim == 0:
        raise ValueError(f"{name}: expected shape [..., columns], got []")


def require_dense(name: str, tensor: Tensor) -> None:
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name}: expected a dense tensor, got {tensor.layout}")


def check_tensor(name: str, tensor: Tensor, x: Tensor) -> None:
    """Refuses what would never reach the library: PyTorch dispatches on layouts and devices."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
    require_dense(name, tensor)
    if tensor.device != x.device:
        raise ValueError(f"{name}: expected device {x.device}, as x, got {tensor.device}")


def is_dtensor(tensor: Tensor) -> bool:
    """Without importing the class, which is slow."""
    return hasattr(tensor, "device_mesh")


def own_experts(name: str, parameter: Any) -> Tensor:
    """A packed weight or bias itself, or this rank's part if it is a DTensor."""
    if not is_dtensor(parameter):
        return parameter  # type: ignore[no-any-return]
    if not all(p.is_replicate() or getattr(p, "dim", None) == 0 for p in parameter.placements):
        raise ValueError(
            f"{name}: expected a DTensor of whole experts, Replicate() or Shard(0), got "
            f"{parameter.placements}; redistribute it, or pass to_local() and sum the results"
        )
    return parameter.to_local()  # type: ignore[no-any-return]


def device_kind(x: Tensor) -> str:
    """x.device.type, for an x that was checked, in a fifth of the time."""
    return "cuda" if x.is_cuda else "cpu" if x.is_cpu else "meta"


def autocast_dtype(kind: str) -> torch.dtype | None:
    if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """As autocast does, this leaves FP64 and integers alone, and also FP8, which would lack its
    scales. The library then refuses them."""
    if dtype is None or tensor.dtype == dtype or tensor.dtype not in _CAST:
        return tensor
    return tensor.to(dtype)


def cast_all(weights: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """For weights of one dtype."""
    return weights if weights[0].dtype == dtype else [cast(weight, dtype) for weight in weights]


def flatten(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def unflatten(y: Tensor, x: Tensor) -> Tensor:
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[-1])


def count_ids(ids: Tensor, experts: int) -> Tensor:
    """[E], of flat int64 ids, where E skips a slot. Unlike bincount, it waits for no device."""
    return ids.new_zeros(experts + 1).scatter_add(0, ids, torch.ones_like(ids))[:experts]


def _scalars(name: str, values: Tensor, x: Tensor) -> Tensor:
    check_tensor(name, values, x)
    if not torch.compiler.is_dynamo_compiling() and values.is_neg():
        return values.resolve_neg()  # its memory holds the opposite values
    return values


def per_row(name: str, values: Tensor | None, x: Tensor) -> Tensor | None:
    """Takes the leading shape of x or its flat form, either of them also as a column."""
    if values is None:
        return None
    values = _scalars(name, values, x)
    if values.ndim == 1 and x.ndim == 2 and values.shape[0] == x.shape[0]:
        return values
    leading = tuple(x.shape)[:-1]
    rows = math.prod(leading)
    if tuple(values.shape) not in (leading, (*leading, 1), (rows,), (rows, 1)):
        raise ValueError(
            f"{name}: expected shape {list(leading)}, one value per row of x, "
            f"got {list(values.shape)}"
        )
    return values if values.ndim == 1 else values.reshape(rows)


def per_slot(name: str, values: Tensor, x: Tensor) -> Tensor:
    """[T, K], from that or from the leading shape of x and K."""
    values = _scalars(name, values, x)
    leading = tuple(x.shape)[:-1]
    if values.ndim == 0 or tuple(values.shape)[:-1] not in (leading, (math.prod(leading),)):
        raise ValueError(
            f"{name}: expected shape [{''.join(f'{size}, ' for size in leading)}K], "
            f"K values per token of x, got {list(values.shape)}"
        )
    return flatten(values)


def counts_tensor(name: str, counts: Counts, x: Tensor) -> Tensor:
    if not isinstance(counts, Tensor):
        try:
            return torch.tensor(counts, device="cpu")
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise TypeError(
                f"{name}: expected a tensor or a list of ints, got {counts!r}"
            ) from error
    if counts.is_cpu or counts.device == x.device:
        return counts
    if counts.is_meta:
        raise ValueError(f"{name}: expected device cpu or {x.device}, got meta")
    return counts.to(x.device)
