"""Quantized tensors as Blackwell's GEMMs take them. These run on any device."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from moefuse import _layouts, _operators
from moefuse._formats import FORMATS, LINES, MXFP8, layout_of
from moefuse.quantized import QuantizedTensor


@overload
def to_mxfp8(tensors: QuantizedTensor) -> QuantizedTensor: ...
@overload
def to_mxfp8(tensors: Sequence[QuantizedTensor]) -> list[QuantizedTensor]: ...
def to_mxfp8(
    tensors: QuantizedTensor | Sequence[QuantizedTensor],
) -> QuantizedTensor | list[QuantizedTensor]:
    """FP8 blocks as MXFP8 with the same values. The data is shared, and the scales are swizzled.

    A list takes one launch for 128 tensors. Scales must be powers of two. If a tensor does not say
    whether they are, as one from a checkpoint, they are first read on the host.
    """
    if isinstance(tensors, QuantizedTensor):
        return to_mxfp8([tensors])[0]
    tensors = _listed("tensors", tensors)
    for index, tensor in enumerate(tensors):
        _require_exponents(f"tensors[{index}]" if len(tensors) > 1 else "tensor", tensor)
    together = iter(_broadcast([tensor for tensor in tensors if tensor.counts is None]))
    return [
        _as_mxfp8(tensor, next(together) if tensor.counts is None else _broadcast([tensor])[0])
        for tensor in tensors
    ]


def _listed(name: str, tensors: Sequence[QuantizedTensor]) -> list[QuantizedTensor]:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{name}: expected a list of QuantizedTensor, got {type(tensors).__name__}")
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, QuantizedTensor):
            raise TypeError(
                f"{name}[{index}]: expected a QuantizedTensor, got {type(tensor).__name__}"
            )
        if tensor.device != tensors[0].device:
            raise ValueError(
                f"{name}[{index}]: expected device {tensors[0].device}, as {name}[0], "
                f"got {tensor.device}"
            )
    return list(tensors)


def _require_exponents(name: str, tensor: QuantizedTensor) -> None:
    """On a GPU the library can refuse a scale only by an assertion, which ends the process."""
    if not tensor._layout().is_fp8:
        raise ValueError(f"{name}: expected an FP8 block format, got {tensor.format}")
    if tensor.power_of_two is False:
        raise ValueError(f"{name}: expected scales that are powers of two, got FP32 scales")
    if tensor.power_of_two or not tensor.scales.is_cuda or torch.compiler.is_compiling():
        return
    if not torch.cuda.is_current_stream_capturing():
        counts = None if tensor.counts is None else tensor.counts.cpu()
        _operators.swizzle([tensor.scales.cpu()], counts, tensor._description())


def _broadcast(tensors: list[QuantizedTensor]) -> list[Tensor]:
    if not tensors:
        return []
    descriptions = [field for tensor in tensors for field in tensor._description()]
    scales = [tensor.scales for tensor in tensors]
    return _operators.swizzle(scales, tensors[0].counts, descriptions)  # type: ignore[no-any-return]


def _as_mxfp8(tensor: QuantizedTensor, scales: Tensor) -> QuantizedTensor:
    shape, data, source = tuple(tensor.shape), tensor.data, tensor.source
    if tensor.format == LINES and tensor.counts is None and len(shape) > 2:
        # Its leading dimensions are rows, where those of MXFP8 would be a stack.
        shape, source = tuple(tensor._layout().stack_shape()[1:]), None
        data = data if tensor.columnwise else data.flatten(0, -2)
    layout = layout_of(MXFP8, shape, tensor.counts, tensor.columnwise, transposed=True)
    return tensor._with(
        data=data,
        scales=scales.view(layout.scales_shape()),
        format=MXFP8,
        shape=shape,
        source=source,
        power_of_two=None,
        is_swizzled=True,
    )


def pack_weights(weights: Sequence[QuantizedTensor]) -> tuple[Tensor, Tensor, Tensor]:
    """For a grouped GEMM on MXFP8 or NVFP4 matrices that are alike: where each one's data is, where
    its swizzled scales are, and the buffer that holds those.

    The pointers are two halves of one int64 tensor on the weights' device, and one launch does it
    all for 256 weights. The caller keeps the buffer and the weights alive.
    """
    weights = _listed("weights", weights)
    if not weights:
        none = torch.empty(0, dtype=torch.int64)
        return none, none, torch.empty(0, dtype=torch.uint8)
    for index, weight in enumerate(weights):
        if not weight.data.is_contiguous() or weight.data.data_ptr() % _layouts.VECTOR_BYTES != 0:
            raise ValueError(f"weights[{index}]: expected contiguous data aligned to 16 bytes")
    pointers, buffer = pack("weights", weights, [weight.data for weight in weights])
    return pointers[: len(weights)], pointers[len(weights) :], buffer


def pack(name: str, weights: list[QuantizedTensor], data: list[Tensor]) -> tuple[Tensor, Tensor]:
    """All the pointers, and the buffer. `data` is that of the weights, and contiguous."""
    first = weights[0]
    if first._layout().is_fp8 or first.counts is not None or len(first.shape) != 2:
        raise ValueError(
            f"{name}[0]: expected an MXFP8 or NVFP4 matrix without counts, got {first}"
        )
    for index, weight in enumerate(weights):
        require_alike(name, index, weight, first, "shape", "format", "columnwise", "transposed")
    if len({weight.is_swizzled for weight in weights}) > 1:
        weights = [weight.swizzled() for weight in weights]
    return _operators.pack_weights(  # type: ignore[no-any-return]
        [matrix.view(-1).view(matrix.shape) for matrix in data],
        [weight.scales for weight in weights],
        FORMATS.index(first.format),
        first.columnwise and not first.transposed,
        weights[0].is_swizzled,
    )


def require_alike(
    name: str, index: int, weight: QuantizedTensor, first: QuantizedTensor, *attributes: str
) -> None:
    for attribute in attributes:
        expected, got = getattr(first, attribute), getattr(weight, attribute)
        if got != expected:
            expected, got = (list(v) if attribute == "shape" else v for v in (expected, got))
            raise ValueError(
                f"{name}[{index}]: expected {attribute} {expected}, as {name}[0], got {got}"
            )
