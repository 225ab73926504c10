"""Quantized tensors. docs/fp8.md gives their layout, which is also what is stored of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse import _inputs, _operators, _quantizers
from moefuse._inputs import Counts
from moefuse._quantizers import FORMATS, SQUARE

FORMAT_VERSION = 1


class QuantizedTensor:
    """E4M3 `data` and the FP32 `scales` by which blocks of it are multiplied.

    `quantize` makes one. So does `QuantizedTensor(weight, weight_scale_inv, "fp8_128x128")`, from a
    checkpoint whose rows of scales need not be padded.

    Attributes:
        shape: that of the tensor it stands for.
        source: that tensor, if it requires grad. It gets the gradient of a layer's weight.
    """

    __module__ = "moefuse"  # the name in stored files

    def __init__(
        self,
        data: Tensor,
        scales: Tensor,
        format: str,
        *,
        columnwise: bool = False,
        counts: Tensor | None = None,
        shape: Sequence[int] | None = None,
        source: Tensor | None = None,
    ) -> None:
        _check_format(format)
        _inputs.check_x("data", data)
        _inputs.check_tensor("scales", scales, data)
        if data.dtype != torch.float8_e4m3fn:
            raise TypeError(f"data: expected torch.float8_e4m3fn, got {data.dtype}")
        if not scales.is_floating_point():
            raise TypeError(f"scales: expected a floating type, got {scales.dtype}")
        if shape is None:
            shape = (data.mT if columnwise else data).shape

        self.format = format
        self.columnwise = columnwise
        self.counts = counts
        self.shape = torch.Size(shape)
        self.source = source
        data_shape, scales_shape = _array_shapes(self.shape, format, columnwise, counts)
        if tuple(data.shape) != data_shape:
            raise ValueError(f"data: expected shape {list(data_shape)}, got {list(data.shape)}")
        self.data = data.detach()
        self.scales = self._padded(scales.detach().float(), scales_shape)

    def _padded(self, scales: Tensor, shape: tuple[int, ...]) -> Tensor:
        if tuple(scales.shape) == shape:
            return scales
        if self.counts is None:
            square = self.format == SQUARE
            used = _quantizers.blocks_in(self.data.shape[-1]) if square else self._lines()
            if tuple(scales.shape) == (*shape[:-1], used):
                return torch.nn.functional.pad(scales, (0, shape[-1] - used))
        raise ValueError(
            f"scales: expected shape {list(shape)} for {self.format} data of shape "
            f"{list(self.data.shape)}, got {list(scales.shape)}"
        )

    def _lines(self) -> int:
        return math.prod(self.data.shape[:-1])

    def __repr__(self) -> str:
        orientation = "columnwise" if self.columnwise else "rowwise"
        return f"QuantizedTensor({self.format}, {orientation}, {list(self.shape)}, {self.device})"

    @property
    def device(self) -> torch.device:
        return self.data.device

    def dequantize(self) -> Tensor:
        """FP32, of `shape`. Rows past the sum of the counts are zero."""
        values: Tensor = _operators.dequantize(
            self.data,
            self.scales,
            self.counts,
            _stack_shape(self.shape, self.format, self.counts),
            FORMATS.index(self.format),
            self.columnwise,
        )
        return values.view(self.shape)

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        """A copy on another device, without `source`."""
        device = torch.device(device)
        return self._with(
            data=self.data.to(device),
            scales=self.scales.to(device),
            counts=None if self.counts is None else self.counts.to(device),
        )

    def detach(self) -> "QuantizedTensor":
        """The same without `source`: a frozen weight."""
        return self._with()

    @property
    def mT(self) -> "QuantizedTensor":
        """The transpose of each matrix, in the same memory: for weights stored as [E, in, out]."""
        if self.format != SQUARE or self.counts is not None:
            raise ValueError(f"mT: expected {SQUARE} without counts, got {self}")
        source = None if self.source is None else self.source.mT
        return self._with(columnwise=not self.columnwise, shape=None, source=source)

    def _stored_fields(self) -> dict[str, Any]:
        return {
            "data": self.data,
            "scales": self.scales,
            "format": self.format,
            "columnwise": self.columnwise,
            "counts": self.counts,
            "shape": tuple(self.shape),
        }

    def _with(self, **changes: Any) -> "QuantizedTensor":
        return QuantizedTensor(**{**self._stored_fields(), **changes})

    def __getstate__(self) -> dict[str, Any]:
        # As bytes, since plain pickle cannot restore an FP8 tensor.
        data = self.data.view(torch.uint8)
        return {"version": FORMAT_VERSION, **self._stored_fields(), "data": data}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        if (version := fields.pop("version")) != FORMAT_VERSION:
            raise ValueError(
                f"QuantizedTensor: expected format version {FORMAT_VERSION}, got {version}; "
                "upgrade moefuse"
            )
        # Unchecked: a loader may fill or move the tensors only later.
        data = fields["data"].view(torch.float8_e4m3fn)
        vars(self).update(fields, data=data, shape=torch.Size(fields["shape"]), source=None)


torch.serialization.add_safe_globals([QuantizedTensor])


def quantize(
    x: Tensor,
    format: str,
    *,
    counts: Counts | None = None,
    columnwise: bool = False,
    power_of_two: bool = True,
) -> QuantizedTensor:
    """Casts x to E4M3, with a scale for each block. A CPU and a GPU give the same bytes.

    Args:
        x: [..., R, C] of bfloat16, float16 or float32, of any size. Leading dimensions count as
            rows, except for "fp8_128x128" without counts: there they are a stack of matrices.
        format: "fp8_1x128" or "fp8_128x128".
        counts: as for a layer. Blocks then begin anew with each expert's rows.
        columnwise: whether blocks run down the columns. The data is then stored transposed.
        power_of_two: whether scales are powers of two, or else any FP32 value.
    """
    _inputs.check_x("x", x)
    _check_format(format)
    counts = None if counts is None else _inputs.counts_tensor("counts", counts, x).clone()
    stack = x.detach().reshape(_stack_shape(x.shape, format, counts))
    source = x if x.requires_grad else None
    return quantize_stack([stack], x.shape, format, counts, columnwise, power_of_two, source)


def quantize_stack(
    stack: list[Tensor],
    shape: Sequence[int],
    format: str,
    counts: Tensor | None = None,
    columnwise: bool = False,
    power_of_two: bool = True,
    source: Tensor | None = None,
) -> QuantizedTensor:
    """`stack` is one [E, R, C] tensor or E matrices, which between them have `shape`."""
    data, scales = _operators.quantize(
        stack, counts, FORMATS.index(format), columnwise, power_of_two
    )
    data_shape, scales_shape = _array_shapes(shape, format, columnwise, counts)
    return QuantizedTensor(
        data.view(data_shape),
        scales.view(scales_shape),
        format,
        columnwise=columnwise,
        counts=counts,
        shape=shape,
        source=source,
    )


def _check_format(format: str) -> None:
    if format not in FORMATS:
        raise ValueError(f"format: expected {' or '.join(FORMATS)}, got {format!r}")


def _stack_shape(shape: Sequence[int], format: str, counts: Tensor | None) -> list[int]:
    """The tensor as [matrices, rows, columns]."""
    if format != SQUARE or counts is not None:
        return [1, math.prod(shape[:-1]), shape[-1]]
    if len(shape) < 2:
        raise ValueError(f"x: expected shape [..., R, C] for {format}, got {list(shape)}")
    return [math.prod(shape[:-2]), shape[-2], shape[-1]]


def _array_shapes(
    shape: Sequence[int], format: str, columnwise: bool, counts: Tensor | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of the data and the scales."""
    _, rows, columns = _stack_shape(shape, format, counts)
    square = format == SQUARE
    scales = _quantizers.scales_shape(rows, columns, square, columnwise, counts)
    if counts is not None:
        return (rows * columns,) if columnwise else tuple(shape), scales
    stack = tuple(shape[:-2]) if square else ()
    return (*stack, columns, rows) if columnwise else tuple(shape), (*stack, *scales)
