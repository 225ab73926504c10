"""Quantized tensors. docs/fp8.md and docs/microscaling.md give their stored layouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moefuse import _formats, _inputs, _operators, _quantizers
from moefuse._formats import FORMATS, MXFP8, SQUARE, Layout, layout_of
from moefuse._inputs import Counts

FORMAT_VERSION = 2

# What the fields that came with version 2 are in a file of version 1.
_IN_VERSION_1 = {
    "power_of_two": None,
    "amax": None,
    "hadamard": False,
    "is_swizzled": False,
}


class QuantizedTensor:
    """Quantized `data`, and the `scales` by which blocks of it are multiplied.

    `quantize` makes one. So does this constructor, from a checkpoint's arrays, whose scales need
    not be padded: `QuantizedTensor(weight, weight_scale_inv, "fp8_128x128")`.

    Attributes:
        shape: that of the tensor it stands for.
        source: that tensor, if it requires grad. It gets the gradient of a layer's weight.
        transposed: whether the data is [C, R]. Columnwise data is, but for MXFP8 from `quantize`.
        power_of_two: whether FP8 block scales were made powers of two, or None if that is unknown.
        amax: NVFP4's largest magnitude in each matrix or expert.
        hadamard: whether the data is that of the Hadamard transform.
        is_swizzled: whether the scales, whatever their shape, are in the 128x4 GEMM layout.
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
        transposed: bool = False,
        power_of_two: bool | None = None,
        amax: Tensor | None = None,
        hadamard: bool = False,
        is_swizzled: bool = False,
    ) -> None:
        _formats.check(format)
        _inputs.check_x("data", data)
        _inputs.check_tensor("scales", scales, data)
        layout = layout_of(format, (), counts, columnwise, transposed)
        if layout.is_nvfp4 and data.dtype == torch.float4_e2m1fn_x2:
            data = data.view(torch.uint8)
        if data.dtype != layout.data_type:
            raise TypeError(f"data: expected {layout.data_type}, got {data.dtype}")
        if shape is None:
            *leading, width = data.shape
            shape = (*leading, 2 * width if layout.is_nvfp4 else width)
            shape = (*shape[:-2], *shape[-2:][::-1]) if layout.transposed else shape

        self.format = format
        self.columnwise = columnwise
        self.counts = counts
        self.shape = torch.Size(shape)
        self.source = source
        self.transposed = layout.transposed
        self.power_of_two = power_of_two
        self.hadamard = hadamard
        self.is_swizzled = is_swizzled
        if is_swizzled and layout.is_fp8:
            raise ValueError(f"is_swizzled: expected False for {format}, got True")
        if format == MXFP8 and layout.transposed and not is_swizzled:
            raise ValueError("transposed: expected only with swizzled scales for MXFP8")
        if hadamard and not (layout.is_nvfp4 and columnwise):
            raise ValueError("hadamard: expected only for columnwise NVFP4")
        if tuple(data.shape) != (expected := self._layout().data_shape()):
            raise ValueError(f"data: expected shape {list(expected)}, got {list(data.shape)}")
        self.data = data.detach()
        self.scales = self._padded(self._of_scale_type(scales.detach()))
        self.amax = self._checked_amax(amax)

    def _layout(self) -> Layout:
        return layout_of(self.format, self.shape, self.counts, self.columnwise, self.transposed)

    def _of_scale_type(self, scales: Tensor) -> Tensor:
        if self._layout().is_fp8:
            if not scales.is_floating_point():
                raise TypeError(f"scales: expected a floating type, got {scales.dtype}")
            return scales.float()
        own = torch.float8_e8m0fnu if self.format == MXFP8 else torch.float8_e4m3fn
        if scales.dtype not in (torch.uint8, own):
            raise TypeError(f"scales: expected torch.uint8 or {own}, got {scales.dtype}")
        return scales.view(torch.uint8)

    def _padded(self, scales: Tensor) -> Tensor:
        shape, used = (self._layout().scales_shape(padded) for padded in (True, False))
        if tuple(scales.shape) == shape:
            return scales
        if tuple(scales.shape) == used and not self.is_swizzled:
            return torch.nn.functional.pad(
                scales, (0, shape[-1] - used[-1], 0, shape[-2] - used[-2])
            )
        raise ValueError(
            f"scales: expected shape {list(shape)} for {self.format} data of shape "
            f"{list(self.data.shape)}, got {list(scales.shape)}"
        )

    def _checked_amax(self, amax: Tensor | None) -> Tensor | None:
        if (amax is not None) != self._layout().is_nvfp4:
            expected, got = ("a tensor", "none") if amax is None else ("none", "one")
            raise ValueError(f"amax: expected {expected} for {self.format}, got {got}")
        if amax is None:
            return None
        _inputs.check_tensor("amax", amax, self.data)
        if amax.numel() != torch.Size(shape := self._layout().amax_shape()).numel():
            raise ValueError(f"amax: expected shape {list(shape)}, got {list(amax.shape)}")
        return amax.detach().float().reshape(shape)

    def __repr__(self) -> str:
        orientation = "columnwise" if self.columnwise else "rowwise"
        state = f"{orientation}, swizzled" if self.is_swizzled else orientation
        return f"QuantizedTensor({self.format}, {state}, {list(self.shape)}, {self.device})"

    @property
    def device(self) -> torch.device:
        return self.data.device

    def dequantize(self) -> Tensor:
        """FP32, of `shape`, with the Hadamard transform undone. Spare rows are zero."""
        values: Tensor = _operators.dequantize(
            *(self.data, self.scales, self.amax, self.counts, self._layout().stack_shape()),
            *(FORMATS.index(self.format), self.columnwise, self.hadamard, self.is_swizzled),
            self.transposed and self.format == MXFP8,
        )
        return values.view(self.shape)

    def swizzled(self) -> "QuantizedTensor":
        """The same MXFP8 or NVFP4 data, with its scales as Blackwell's tensor cores read them."""
        if self._layout().is_fp8:
            raise ValueError(f"swizzled: expected MXFP8 or NVFP4, got {self}; see to_mxfp8")
        if self.is_swizzled:
            return self
        (scales,) = _operators.swizzle([self.scales], self.counts, self._description())
        scales = scales.view(self.scales.shape)
        return self._with(scales=scales, is_swizzled=True, source=self.source)

    def _description(self) -> list[int]:
        """As the swizzle operator takes it."""
        return [*self._layout().stack_shape(), FORMATS.index(self.format), int(self.columnwise)]

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        """A copy on another device, without `source`."""
        fields = self._stored_fields().items()
        return self._with(**{name: t.to(device) for name, t in fields if isinstance(t, Tensor)})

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
            "transposed": self.transposed,
            "power_of_two": self.power_of_two,
            "amax": self.amax,
            "hadamard": self.hadamard,
            "is_swizzled": self.is_swizzled,
        }

    def _with(self, **changes: Any) -> "QuantizedTensor":
        return QuantizedTensor(**{**self._stored_fields(), **changes})

    def __getstate__(self) -> dict[str, Any]:
        # As bytes, since plain pickle cannot restore an FP8 tensor.
        data = self.data.view(torch.uint8)
        return {"version": FORMAT_VERSION, **self._stored_fields(), "data": data}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        if (version := fields.pop("version")) == 1:
            fields.update(_IN_VERSION_1, transposed=fields["columnwise"])
        elif version != FORMAT_VERSION:
            raise ValueError(
                f"QuantizedTensor: expected format version {FORMAT_VERSION} or earlier, "
                f"got {version}; upgrade moefuse"
            )
        # Unchecked: a loader may fill or move the tensors only later.
        vars(self).update(fields, shape=torch.Size(fields["shape"]), source=None)
        self.data = self.data.view(self._layout().data_type)


torch.serialization.add_safe_globals([QuantizedTensor])


@dataclass(frozen=True)
class WeightCopies:
    """An MXFP8 weight as the recipe itself would quantize it: the forward pass reads one copy, and
    the backward pass the other. Each is a stack or a list of matrices."""

    rowwise: QuantizedTensor | Sequence[QuantizedTensor]
    columnwise: QuantizedTensor | Sequence[QuantizedTensor]


def quantize(
    x: Tensor,
    format: str,
    *,
    counts: Counts | None = None,
    columnwise: bool = False,
    power_of_two: bool = True,
    hadamard: bool = False,
    stochastic_rounding: bool = False,
) -> QuantizedTensor:
    """Casts x to 8 or 4 bits, with a scale for each block. A CPU and a GPU give the same bytes.

    Args:
        x: [..., R, C] of bfloat16, float16 or float32. For MXFP8 and NVFP4, C is whole blocks.
            Leading dimensions are a stack of matrices, or with counts or "fp8_1x128" more rows.
        format: "fp8_1x128", "fp8_128x128", "mxfp8", "nvfp4" or "nvfp4_16x16".
        counts: as for a layer. Blocks then begin anew with each expert's rows.
        columnwise: whether blocks run down the columns.
        power_of_two: whether FP8 block scales are powers of two, or else any FP32 value.
        hadamard: for columnwise NVFP4, whether each 16 rows are transformed first.
        stochastic_rounding: for NVFP4. It draws from PyTorch's generator for the device of x.
    """
    _inputs.check_x("x", x)
    _formats.check(format)
    counts = None if counts is None else _inputs.counts_tensor("counts", counts, x).clone()
    layout = layout_of(format, x.shape, counts, columnwise)
    return quantize_stack(
        [x.detach().reshape(layout.stack_shape())],
        layout,
        counts,
        power_of_two=power_of_two,
        hadamard=hadamard,
        random_key=_quantizers.draw_random_key(x) if stochastic_rounding else None,
        source=x if x.requires_grad else None,
    )


def quantize_stack(
    stack: list[Tensor],
    layout: Layout,
    counts: Tensor | None = None,
    *,
    power_of_two: bool = True,
    hadamard: bool = False,
    random_key: Tensor | None = None,
    source: Tensor | None = None,
) -> QuantizedTensor:
    """`stack` is one [E, R, C] tensor or E matrices, which between them have the layout's shape."""
    settings = FORMATS.index(layout.format), layout.columnwise, power_of_two, hadamard
    data, scales, amax = _operators.quantize(stack, counts, random_key, *settings)
    return QuantizedTensor(
        data.view(layout.data_shape()),
        scales.view(layout.scales_shape()),
        layout.format,
        columnwise=layout.columnwise,
        counts=counts,
        shape=layout.shape,
        source=source,
        power_of_two=power_of_two if layout.is_fp8 else None,
        amax=amax if layout.is_nvfp4 else None,
        hadamard=hadamard,
    )
