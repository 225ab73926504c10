"""The kernels of the operators on quantized tensors, and their fake kernels.

A tensor is a stack of matrices here, its arrays are flat, and a format is an index into FORMATS.
"""

import math
from collections.abc import Sequence
from ctypes import c_size_t

import torch
from torch import Tensor

from moefuse import _bridge, _layouts, _library
from moefuse._bridge import Layer, run
from moefuse._formats import FORMATS, MXFP8, Layout, layout_of, round_up
from moefuse._layouts import VECTOR_ELEMENTS, Weights
from moefuse._library import library, pack

CONVERSION_FIELDS = 5
"""What describes a tensor to `swizzle`: its matrices, rows, columns, format and columnwise."""


def draw_random_key(like: Tensor) -> Tensor:
    """From PyTorch's generator, by a kernel: so a CUDA graph draws a new one in each replay."""
    return torch.randint(2**62, (1,), device=like.device)


def _job(x: Weights, counts: Tensor | None, *others: Tensor | bytes | None) -> Layer:
    operands = x if counts is None else x[0][0], counts, *others
    return Layer(_library.QUANTIZATION, operands, library.moefuse_quantization_workspace)


def _with_aligned_rows(x: Tensor, may_be_transposed: bool) -> Tensor:
    """A layer's widths are whole vectors, but these may be anything."""
    rows, columns = x.shape[-2:]
    if x.numel() == 0:
        return x
    if columns % VECTOR_ELEMENTS != 0:
        return _empty_with_aligned_rows(x, x.shape, x.dtype).copy_(x)
    return x if may_be_transposed and rows % VECTOR_ELEMENTS == 0 else _layouts.readable(x)


def _empty_with_aligned_rows(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    padded = *shape[:-1], round_up(shape[-1], VECTOR_ELEMENTS)
    return like.new_empty(padded, dtype=dtype)[..., : shape[-1]]


def _flat(array: Tensor) -> Tensor:
    return _layouts.contiguous(array).view(-1)


def _layout(x: Weights, counts: Tensor | None, format: int, columnwise: bool) -> Layout:
    return layout_of(FORMATS[format], _layouts.packed_shape(x), counts, columnwise)


def allocate_quantized(
    x: Weights, counts: Tensor | None, _key: Tensor | None, format: int, columnwise: bool, *_: bool
) -> tuple[Tensor, Tensor, Tensor]:
    layout = _layout(x, counts, format, columnwise)
    return (
        x[0].new_empty(math.prod(layout.data_shape()), dtype=layout.data_type),
        x[0].new_empty(math.prod(layout.scales_shape()), dtype=layout.scale_type),
        x[0].new_empty(
            math.prod(layout.amax_shape()) if layout.is_nvfp4 else 0, dtype=torch.float32
        ),
    )


def quantize(
    x: Weights,
    counts: Tensor | None,
    random_key: Tensor | None,
    format: int,
    columnwise: bool,
    power_of_two: bool,
    hadamard: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    layout = _layout(x, counts, format, columnwise)
    data, scales, amax = allocate_quantized(x, counts, random_key, format, columnwise)
    x = [_with_aligned_rows(tensor, layout.is_fp8) for tensor in x]
    settings = _library.QUANTIZATION_SETTINGS.pack(
        format, columnwise, not power_of_two, hadamard, 0, 0
    )
    job = _job(x, counts, data, scales, settings, amax if layout.is_nvfp4 else None, random_key)
    run(library.moefuse_quantize, data, job.workspace_bytes, job.struct)
    return data, scales, amax


def allocate_dequantized(
    data: Tensor,
    _scales: Tensor,
    _amax: Tensor | None,
    _counts: Tensor | None,
    shape: Sequence[int],
    *_: int,
) -> Tensor:
    return data.new_empty(shape, dtype=torch.float32)


def dequantize(
    data: Tensor,
    scales: Tensor,
    amax: Tensor | None,
    counts: Tensor | None,
    shape: Sequence[int],
    format: int,
    columnwise: bool,
    *others: bool,
) -> Tensor:
    x = _empty_with_aligned_rows(data, shape, torch.float32)
    settings = _library.QUANTIZATION_SETTINGS.pack(format, columnwise, False, *others)
    amax = None if amax is None else _flat(amax)
    job = _job([x], counts, _flat(data), _flat(scales), settings, amax, None)
    run(library.moefuse_dequantize, data, job.workspace_bytes, job.struct)
    return x.contiguous()


def _split(descriptions: Sequence[int]) -> list[Sequence[int]]:
    starts = range(0, len(descriptions), CONVERSION_FIELDS)
    return [descriptions[start : start + CONVERSION_FIELDS] for start in starts]


def allocate_swizzled(
    scales: Weights, counts: Tensor | None, descriptions: Sequence[int]
) -> Weights:
    def allocate(like: Tensor, description: Sequence[int]) -> Tensor:
        *shape, format, columnwise = description
        layout = layout_of(FORMATS[format], shape, counts, bool(columnwise))
        if layout.is_fp8:
            layout = layout._replace(format=MXFP8)
        return like.new_empty(math.prod(layout.scales_shape()), dtype=torch.uint8)

    return [allocate(*pair) for pair in zip(scales, _split(descriptions), strict=True)]


def swizzle(scales: Weights, counts: Tensor | None, descriptions: Sequence[int]) -> Weights:
    """Of one MXFP8 or NVFP4 tensor, or by a broadcast of any number of FP8 ones."""
    results, scales = allocate_swizzled(scales, counts, descriptions), list(map(_flat, scales))
    jobs = b"".join(
        pack(source, counts, result, _library.CONVERSION_SETTINGS.pack(*description))
        for source, result, description in zip(scales, results, _split(descriptions), strict=True)
    )
    size = _bridge.workspace_bytes(library.moefuse_scale_conversion_workspace, jobs)
    if scales[0].dtype == torch.uint8:
        run(library.moefuse_swizzle_scales, scales[0], size, jobs)
    else:
        run(library.moefuse_broadcast_scales, scales[0], size, jobs, c_size_t(len(scales)))
    return results


def allocate_packed(data: Weights, scales: Weights, *_: int) -> tuple[Tensor, Tensor]:
    """The pointers and the buffer."""
    pointers = data[0].new_empty(2 * len(data), dtype=torch.int64)
    return pointers, scales[0].new_empty(len(scales) * scales[0].numel())


def pack_weights(data: Weights, scales: Weights, *settings: int) -> tuple[Tensor, Tensor]:
    pointers, buffer = allocate_packed(data, scales)
    # Even the strides that mean nothing must be alike.
    scales = [_flat(matrix).view(matrix.shape) for matrix in scales]
    job = pack(data, scales, pointers, buffer, _library.PACKING_SETTINGS.pack(*settings))
    run(library.moefuse_pack_weights, pointers, 0, job)
    return pointers, buffer
