"""How tensors lie in memory, and which of them the kernels can read in place."""

import torch
from torch import Tensor

Weights = list[Tensor]
"""One [E, out, in] tensor if packed, or E matrices if discrete.

Where a layer takes a quantized weight, those are its data. Its scales follow, and for NVFP4 its
amax. MXFP8 may then have a second such copy, for the backward pass. Last come the tensors that get
its gradient, if any do. Data and scales differ in dtype: NVFP4's are uint8 and E4M3.
"""

VECTOR_BYTES = 16
VECTOR_ELEMENTS = 8

# By the dtype of the data: that of the scales, and how many tensors follow the data.
_QUANTIZED = {
    torch.float8_e4m3fn: ((torch.float32, torch.uint8), 1),
    torch.uint8: ((torch.float8_e4m3fn,), 2),
}


def _data_count(weights: Weights) -> int:
    """0 unless they are quantized. The library refuses data without scales."""
    if not weights or weights[0].dtype not in _QUANTIZED:
        return 0
    for count, weight in enumerate(weights):
        if weight.dtype != weights[0].dtype:
            return count if weight.dtype in _QUANTIZED[weights[0].dtype][0] else 0
    return 0


def quantized_copies(weights: Weights) -> list[Weights]:
    """The tensors of each: none, one or two."""
    copies = []
    while data := _data_count(weights):
        size = data + _QUANTIZED[weights[0].dtype][1]
        copies.append(weights[:size])
        weights = weights[size:]
    return copies


def read_forward(leaves: Weights) -> Weights:
    """Those of a weight's leaves that a forward pass reads."""
    return (quantized_copies(leaves) or [leaves])[0]


def arrays_of(weights: Weights) -> tuple[Weights, Tensor | None, Tensor | None]:
    """The values, the scales and the amax. An imagined weight passes through."""
    if not isinstance(weights, list) or not (count := _data_count(weights)):
        return weights, None, None
    amax = weights[count + 1] if weights[0].dtype == torch.uint8 else None
    return weights[:count], weights[count], amax


def sides(weights: Weights) -> tuple[int, int]:
    """Each expert's outputs and inputs. NVFP4 has two values in each byte."""
    first = weights[0]
    outputs, inputs = first.shape[-2:]
    if first.dtype != torch.uint8:
        return outputs, inputs
    return (2 * outputs, inputs) if is_transposed(first) else (outputs, 2 * inputs)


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
