"""The attributes by which a trainer has a weight's gradient added straight into its own buffer.

main_grad                 the buffer, of float32, bfloat16 or float16
__fsdp_param__            if it exists, get_main_grad() gives the buffer, in the backward pass
overwrite_main_grad       store instead of adding; read from the first weight
grad_added_to_main_grad   if it exists, it becomes True and autograd gets a placeholder
zero_out_wgrad            the placeholder is zero instead of uninitialised
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

NamedWeights = Mapping[str, Any]

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def require(name: str, weight: Any) -> Tensor:
    main_grad = getattr(weight, "main_grad", None)
    if not isinstance(main_grad, Tensor):
        got = "none" if main_grad is None else type(main_grad).__name__
        raise ValueError(
            f"{name}.main_grad: expected a tensor, as accumulate_into_main_grad is set, got {got}"
        )
    return main_grad


def _target(name: str, weight: Any) -> Tensor:
    """Its main_grad in its own shape. The trainer may keep it flat."""
    main_grad = require(name, weight)
    if main_grad.dtype not in _DTYPES:
        raise TypeError(
            f"{name}.main_grad: expected float32, bfloat16 or float16, got {main_grad.dtype}"
        )
    if main_grad.device != weight.device:
        raise ValueError(
            f"{name}.main_grad: expected device {weight.device}, got {main_grad.device}"
        )
    if main_grad.shape == weight.shape:
        return main_grad
    is_flat = main_grad.ndim < weight.ndim and main_grad.is_contiguous()
    if not is_flat or main_grad.numel() != weight.numel():
        raise ValueError(
            f"{name}.main_grad: expected shape {list(weight.shape)} or a flat form of it, "
            f"got {list(main_grad.shape)}"
        )
    return main_grad.view(weight.shape)


def _buffers(weights: NamedWeights) -> list[Tensor]:
    buffers = [_target(name, weight) for name, weight in weights.items()]
    dtype = buffers[0].dtype
    for name, buffer in zip(weights, buffers, strict=True):
        if buffer.dtype != dtype:
            raise TypeError(f"{name}.main_grad: expected {dtype}, as the first, got {buffer.dtype}")
    return buffers


def check(weights: NamedWeights) -> None:
    """For the forward pass, so that a fault shows before any layer's gradient is touched."""
    if not hasattr(next(iter(weights.values())), "__fsdp_param__"):
        _buffers(weights)


def targets(weights: NamedWeights) -> tuple[list[Tensor], bool]:
    """The buffers, and whether to add to them."""
    for weight in weights.values():
        if hasattr(weight, "__fsdp_param__"):
            weight.main_grad = weight.get_main_grad()
    first, buffers = next(iter(weights.values())), _buffers(weights)
    if not first.is_meta and len({buffer.data_ptr() for buffer in buffers}) < len(buffers):
        raise ValueError("main_grad: expected a buffer for each expert, got one of them twice")
    return buffers, not getattr(first, "overwrite_main_grad", False)


@functools.cache
def _shared_placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def placeholders(weights: Sequence[Any]) -> list[Tensor | None]:
    """What autograd gets instead of the gradients, so that the trainer's hooks still fire."""
    results: list[Tensor | None] = []
    for weight in weights:
        like = {"dtype": weight.dtype, "device": weight.device}
        if not hasattr(weight, "grad_added_to_main_grad"):
            results.append(None)
        elif getattr(weight, "zero_out_wgrad", False):
            results.append(torch.zeros(weight.shape, **like))  # its own: autograd may add to it
        elif torch.compiler.is_dynamo_compiling():
            results.append(torch.empty(weight.shape, **like))
        else:
            # Autograd copies a gradient that anyone else holds, but takes a new alias as it is.
            results.append(_shared_placeholder(weight.shape, **like).detach())
    return results


def mark_added(weights: Sequence[Any]) -> None:
    for weight in weights:
        if hasattr(weight, "grad_added_to_main_grad"):
            weight.grad_added_to_main_grad = True
