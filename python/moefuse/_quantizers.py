"""The kernels of the quantize and dequantize operators, and their fake kernels.

A tensor is a stack of matrices here, and its data and scales are flat.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from moefuse import _layouts, _library
from moefuse._bridge import Layer, run
from moefuse._layouts import VECTOR_ELEMENTS, Weights
from moefuse._library import library

FORMATS = ("fp8_1x128", "fp8_128x128")  # by moefuse_format
SQUARE = FORMATS[1]
BLOCK_SIZE = 128
_SCALE_ROW_MULTIPLE = 4


def blocks_in(size: int) -> int:
    return (size + BLOCK_SIZE - 1) // BLOCK_SIZE


def _most_groups(rows: int, experts: int) -> int:
    """How many experts can have a row. It is symbolic if `rows` is."""
    smaller: Any = torch.sym_min(rows, experts)
    return cast(int, smaller)


def most_row_blocks(rows: int, experts: int) -> int:
    """Enough for any counts."""
    return (rows + (BLOCK_SIZE - 1) * _most_groups(rows, experts)) // BLOCK_SIZE


def _round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


def scales_shape(
    rows: int, columns: int, square: bool, columnwise: bool, counts: Tensor | None
) -> tuple[int, ...]:
    """For one matrix. With counts, a length that holds each expert's array for any of them."""
    if counts is None:
        lines, depth = (columns, rows) if columnwise else (rows, columns)
        outer, inner = (blocks_in(lines), blocks_in(depth)) if square else (blocks_in(depth), lines)
        return outer, _round_up(inner, _SCALE_ROW_MULTIPLE)

    row_blocks = most_row_blocks(rows, counts.numel())
    if square != columnwise:
        inner = blocks_in(columns) if square else columns
        return (row_blocks * _round_up(inner, _SCALE_ROW_MULTIPLE),)
    padding = (_SCALE_ROW_MULTIPLE - 1) * _most_groups(rows, counts.numel())
    return (blocks_in(columns) * ((row_blocks if square else rows) + padding),)


def _job(x: Weights, counts: Tensor | None, data: Tensor, scales: Tensor, *settings: int) -> Layer:
    matrix_or_stack = x if counts is None else x[0][0]
    operands = matrix_or_stack, counts, data, scales, _library.QUANTIZATION_SETTINGS.pack(*settings)
    return Layer(_library.QUANTIZATION, operands, library.moefuse_quantization_workspace)


def _with_aligned_rows(x: Tensor) -> Tensor:
    """A layer's widths are whole vectors, but these may be anything."""
    rows, columns = x.shape[-2:]
    if x.numel() == 0 or (columns % VECTOR_ELEMENTS == 0 and rows % VECTOR_ELEMENTS == 0):
        return x
    if columns % VECTOR_ELEMENTS == 0:
        return _layouts.readable(x)
    return _empty_with_aligned_rows(x, x.shape, x.dtype).copy_(x)


def _empty_with_aligned_rows(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    padded = *shape[:-1], _round_up(shape[-1], VECTOR_ELEMENTS)
    return like.new_empty(padded, dtype=dtype)[..., : shape[-1]]


def allocate_quantized(
    x: Weights, counts: Tensor | None, format: int, columnwise: bool, _power_of_two: bool
) -> tuple[Tensor, Tensor]:
    matrices, rows, columns = _layouts.packed_shape(x)
    scales = scales_shape(rows, columns, FORMATS[format] == SQUARE, columnwise, counts)
    return (
        x[0].new_empty(matrices * rows * columns, dtype=torch.float8_e4m3fn),
        x[0].new_empty(matrices * math.prod(scales), dtype=torch.float32),
    )


def quantize(
    x: Weights, counts: Tensor | None, format: int, columnwise: bool, power_of_two: bool
) -> tuple[Tensor, Tensor]:
    data, scales = allocate_quantized(x, counts, format, columnwise, power_of_two)
    x = [_with_aligned_rows(tensor) for tensor in x]
    job = _job(x, counts, data, scales, format, columnwise, not power_of_two)
    run(library.moefuse_quantize, data, job.workspace_bytes, job.struct)
    return data, scales


def allocate_dequantized(
    data: Tensor, _scales: Tensor, _counts: Tensor | None, shape: Sequence[int], *_: int
) -> Tensor:
    return data.new_empty(shape, dtype=torch.float32)


def dequantize(
    data: Tensor, scales: Tensor, counts: Tensor | None, shape: Sequence[int], *settings: int
) -> Tensor:
    x = _empty_with_aligned_rows(data, shape, torch.float32)
    data, scales = (_layouts.contiguous(array).view(-1) for array in (data, scales))
    job = _job([x], counts, data, scales, *settings, False)
    run(library.moefuse_dequantize, data, job.workspace_bytes, job.struct)
    return x.contiguous()
