"""The shapes and types of a quantized tensor's arrays. Sizes may be symbolic."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch

FORMATS = ("fp8_1x128", "fp8_128x128", "mxfp8", "nvfp4", "nvfp4_16x16")  # by moefuse_format
LINES, SQUARE, MXFP8, NVFP4, NVFP4_SQUARE = FORMATS
BLOCK_SIZE = 128
RUN = 16
_SCALE_ROW_MULTIPLE = 4


def check(format: str) -> None:
    if format not in FORMATS:
        raise ValueError(f"format: expected {' or '.join(FORMATS)}, got {format!r}")


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def blocks_in(size: int) -> int:
    return ceil_div(size, BLOCK_SIZE)


def _most_groups(rows: int, experts: int) -> int:
    """How many experts can have a row."""
    smaller: Any = torch.sym_min(rows, experts)
    return cast(int, smaller)


def most_row_blocks(rows: int, experts: int, size: int = BLOCK_SIZE) -> int:
    """Enough for any counts."""
    return (rows + (size - 1) * _most_groups(rows, experts)) // size


class Layout(NamedTuple):
    """Of a tensor of `shape`. `experts` is the length of its counts, or None without any."""

    format: str
    shape: Sequence[int]
    experts: int | None
    columnwise: bool
    transposed: bool
    """Whether the data is [C, R]. Only columnwise MXFP8 has a choice."""

    @property
    def is_fp8(self) -> bool:
        return self.format in (LINES, SQUARE)

    @property
    def is_nvfp4(self) -> bool:
        return self.format in (NVFP4, NVFP4_SQUARE)

    @property
    def data_type(self) -> torch.dtype:
        return torch.uint8 if self.is_nvfp4 else torch.float8_e4m3fn

    @property
    def scale_type(self) -> torch.dtype:
        return torch.float32 if self.is_fp8 else torch.uint8

    def stack(self) -> tuple[int, ...]:
        """The leading dimensions that count matrices, and not rows."""
        if self.format == LINES or self.experts is not None:
            return ()
        if len(self.shape) < 2 and self.format == SQUARE:
            raise ValueError(f"x: expected shape [..., R, C] for {SQUARE}, got {list(self.shape)}")
        return tuple(self.shape[:-2])

    def stack_shape(self) -> list[int]:
        """The tensor as [matrices, rows, columns]."""
        stack = self.stack()
        return [math.prod(stack), math.prod(self.shape[len(stack) : -1]), self.shape[-1]]

    def data_shape(self) -> tuple[int, ...]:
        _, rows, columns = self.stack_shape()
        if not self.transposed:
            return *self.shape[:-1], columns // 2 if self.is_nvfp4 else columns
        if self.experts is None:
            return *self.stack(), columns, round_up(rows, RUN) // 2 if self.is_nvfp4 else rows
        depth = most_row_blocks(rows, self.experts, RUN) * RUN // 2 if self.is_nvfp4 else rows
        return (columns * depth,)

    def amax_shape(self) -> tuple[int, ...]:
        return self.stack() if self.experts is None else (self.experts,)

    def scales_shape(self, padded: bool = True) -> tuple[int, ...]:
        """With counts, a length that holds each expert's array for any of them."""
        _, rows, columns = self.stack_shape()
        if self.experts is not None:
            return (self._grouped_scales(rows, columns, self.experts),)
        lines, depth = (columns, rows) if self.columnwise else (rows, columns)
        line_step, block_step = (BLOCK_SIZE, _SCALE_ROW_MULTIPLE) if padded else (1, 1)
        if self.format == SQUARE:
            return *self.stack(), blocks_in(lines), round_up(blocks_in(depth), block_step)
        if self.format == LINES:
            return blocks_in(depth), round_up(lines, block_step)
        sides = round_up(lines, line_step), round_up(ceil_div(depth, self._block()), block_step)
        return *self.stack(), *(sides if self.columnwise == self.transposed else sides[::-1])

    def _block(self) -> int:
        return RUN if self.is_nvfp4 else 2 * RUN

    def _grouped_scales(self, rows: int, columns: int, experts: int) -> int:
        row_blocks = most_row_blocks(rows, experts)
        if not self.is_fp8:
            depth = _SCALE_ROW_MULTIPLE * self._block()  # of an atom of 128 x 4 scales
            atoms = (
                most_row_blocks(rows, experts, depth) * blocks_in(columns)
                if self.columnwise
                else row_blocks * ceil_div(columns, depth)
            )
            return atoms * BLOCK_SIZE * _SCALE_ROW_MULTIPLE
        square = self.format == SQUARE
        if square != self.columnwise:
            inner = blocks_in(columns) if square else columns
            return row_blocks * round_up(inner, _SCALE_ROW_MULTIPLE)
        padding = (_SCALE_ROW_MULTIPLE - 1) * _most_groups(rows, experts)
        return blocks_in(columns) * ((row_blocks if square else rows) + padding)


def layout_of(
    format: str,
    shape: Sequence[int],
    counts: torch.Tensor | None,
    columnwise: bool,
    transposed: bool = False,
) -> Layout:
    experts = None if counts is None else counts.numel()
    return Layout(
        format, shape, experts, columnwise, columnwise and (transposed or format != MXFP8)
    )
