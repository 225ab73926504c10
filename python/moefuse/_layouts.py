"""How tensors lie in memory, and which of them the kernels can read in place."""

import torch
from torch import Tensor

Weights = list[Tensor]
"""One [E, out, in] tensor if packed, or E matrices if discrete.

Where a layer takes a quantized weight, those are its data. Its scales follow, and then the tensors
that get its gradient, if any do.
"""

VECTOR_BYTES = 16
VECTOR_ELEMENTS = 8


def quantized_count(weights: Weights) -> int:
    """How many of the tensors are quantized data and its scales."""
    if not weights or weights[0].dtype != torch.float8_e4m3fn:
        return 0
    data = sum(weight.dtype == torch.float8_e4m3fn for weight in weights)
    return data + 1 if data < len(weights) else 0  # the library refuses data without scales


def values_and_scales(weights: Weights) -> tuple[Weights, Tensor | None]:
    """An imagined weight passes through."""
    if not isinstance(weights, list) or not (count := quantized_count(weights)):
        return weights, None
    return weights[: count - 1], weights[count - 1]


def is_packed(weights: Weights) -> bool:
    return weights[0].ndim != 2


def packed_shape(weights: Weights) -> tuple[int, ...]:
    return tuple(weights[0].shape) if is_packed(weights) else (len(weights), *weights[0].shape)


def is_transposed(weight: Tensor) -> bool:
    return weight.stride(-1) != 1 and weight.stride(-2) == 1


def is_readable(tensor: Tensor) -> bool:
    """Whether the strides and the address are as moefuse_tensor demands of all but weights."""
    if tensor.ndim < 2:
        return True
    if tensor.data_ptr() % VECTOR_BYTES != 0:
        return False
    if tensor.is_contiguous():
        return True
    *outer_sizes, width = tensor.shape
    *outer_strides, inner_stride = tensor.stride()
    step = max(VECTOR_ELEMENTS, VECTOR_BYTES // tensor.itemsize)
    return inner_stride == 1 and all(
        size <= 1 or (stride >= width and stride % step == 0)
        for size, stride in zip(outer_sizes, outer_strides, strict=True)
    )


def are_readable(weights: Weights) -> bool:
    """One tensor map serves them all, so they must also share their last two strides."""
    return len({weight.stride()[-2:] for weight in weights}) == 1 and all(
        is_readable(weight.mT if is_transposed(weight) else weight) for weight in weights
    )


def overlap(buffer: Tensor, rows: Tensor) -> bool:
    """Whether a contiguous buffer reaches between the first and the last element of a matrix."""
    if buffer.numel() == 0 or rows.numel() == 0 or rows.is_meta:
        return False
    end = rows[-1, -1].data_ptr() + rows.itemsize
    return buffer.data_ptr() < end and rows.data_ptr() < buffer.data_ptr() + buffer.nbytes


def contiguous(tensor: Tensor) -> Tensor:
    """The tensor itself if it is contiguous and aligned, and otherwise a copy."""
    if tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def readable(tensor: Tensor) -> Tensor:
    """The tensor itself if the kernels can read it in place, and otherwise a copy."""
    return tensor if is_readable(tensor) else contiguous(tensor)
