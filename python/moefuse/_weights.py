"""From the forms in which callers give a weight to the list of tensors that a layer takes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import ParameterList

from moefuse import _inputs, _layouts, blackwell
from moefuse._formats import LINES, MXFP8, SQUARE, blocks_in
from moefuse._layouts import Weights
from moefuse.quantized import QuantizedTensor, WeightCopies

ExpertWeights = (
    Tensor
    | Sequence[Tensor]
    | ParameterList
    | QuantizedTensor
    | Sequence[QuantizedTensor]
    | WeightCopies
)
"""[E, out, in], or a list of E matrices at any addresses. Either may be quantized."""

_WIDTH_STEP = 32


def leaves(
    name: str, layout: str, weights: ExpertWeights, x: Tensor, dtype: torch.dtype | None
) -> Weights:
    """`dtype` is autocast's."""
    if isinstance(weights, Tensor):
        _inputs.check_tensor(name, weights, x)
        if weights.ndim <= 2:  # or it would pass for a list of one matrix
            raise ValueError(f"{name}: expected shape {layout}, got {list(weights.shape)}")
        return [_inputs.cast(_inputs.own_experts(name, weights), dtype)]
    if isinstance(weights, (QuantizedTensor, WeightCopies)):
        arrays, sources = quantized(name, layout, weights, x)
        return arrays + sources

    if not isinstance(weights, (list, tuple, ParameterList)) or hasattr(weights, "gate"):
        raise TypeError(
            f"{name}: expected a tensor or a list of matrices, got {type(weights).__name__}"
        )
    if len(weights) == 0:
        raise ValueError(f"{name}: expected a matrix for each expert, got an empty list")
    matrices, device = list(weights), x.device
    if isinstance(matrices[0], QuantizedTensor):
        arrays, sources = _discrete(name, matrices, x)
        return arrays + sources
    for index, matrix in enumerate(matrices):
        is_dense = isinstance(matrix, Tensor) and matrix.layout == torch.strided
        if not is_dense or matrix.device != device or matrix.ndim != 2:
            _inputs.check_tensor(f"{name}[{index}]", matrix, x)
            raise ValueError(f"{name}[{index}]: expected a matrix, got shape {list(matrix.shape)}")
    return matrices if dtype is None else [_inputs.cast(matrix, dtype) for matrix in matrices]


def quantized(name: str, layout: str, weight: object, x: Tensor) -> tuple[Weights, Weights]:
    """Its arrays as _layouts.Weights describes them, and the tensors that get its gradient."""
    if isinstance(weight, WeightCopies):
        return _both_copies(name, layout, weight, x)
    if isinstance(weight, (list, tuple)) and weight:
        return _discrete(name, list(weight), x)
    weight = _checked(name, layout, weight, x, rank=3)
    sources = [] if weight.source is None else [weight.source]
    if weight.format == SQUARE:
        return [_data(weight), _square_scales(weight)], sources
    return [_data(weight), *_microscales(weight.swizzled().scales, weight.amax)], sources


def shape_of(arrays: Weights) -> list[int]:
    values, *_ = _layouts.arrays_of(arrays)
    return [_layouts.packed_shape(values)[0], *_layouts.sides(values)]


def require_gate_and_up(gate: Weights, up: Weights) -> None:
    """What the library cannot check of quantized ones, or would have been given a copy of."""
    (_, scales, amax), (_, up_scales, _) = _layouts.arrays_of(gate), _layouts.arrays_of(up)
    if amax is not None:
        raise ValueError(
            "w1: expected NVFP4 gate and up quantized as one tensor, as they must share its scale, "
            "got a GateUp"
        )
    if scales is None or up_scales is None or scales.dtype != torch.uint8:
        return
    if _layouts.is_transposed(gate[0]) != _layouts.is_transposed(up[0]):
        raise ValueError("w1.up: expected the orientation of the gate, got the other one")


def _checked(name: str, layout: str, weight: object, x: Tensor, rank: int) -> QuantizedTensor:
    if not isinstance(weight, QuantizedTensor):
        raise TypeError(f"{name}: expected a QuantizedTensor, got {type(weight).__name__}")
    if weight.format == LINES:
        raise TypeError(f"{name}: expected format {SQUARE} for an FP8 weight, got {weight.format}")
    if weight.counts is not None:
        raise ValueError(f"{name}: expected a weight quantized without counts, got one with them")
    if weight.hadamard:
        raise ValueError(
            f"{name}: expected a weight without the Hadamard transform, got one with it"
        )
    if len(weight.shape) != rank:
        raise ValueError(f"{name}: expected shape {layout}, got {list(weight.shape)}")
    if weight.amax is not None and any(side % _WIDTH_STEP != 0 for side in weight.shape[-2:]):
        raise ValueError(  # or the padding of its data would pass for values
            f"{name}: expected sides that are multiples of {_WIDTH_STEP}, got {list(weight.shape)}"
        )
    _inputs.check_tensor(name, weight.data, x)
    return weight


def _data(weight: QuantizedTensor) -> Tensor:
    """As [..., out, in]. The library tells from its strides which way microscaled blocks run."""
    data = weight.data
    if weight.format != SQUARE and data.stride(-1) != 1:
        data = data.contiguous()
    return data.mT if weight.transposed else data


def _square_scales(weight: QuantizedTensor) -> Tensor:
    scales = weight.scales[..., : blocks_in(weight.data.shape[-1])]
    return scales.mT if weight.transposed else scales


def _microscales(swizzled: Tensor, amax: Tensor | None) -> Weights:
    if amax is None:
        return [swizzled.contiguous()]
    return [swizzled.contiguous().view(torch.float8_e4m3fn), amax.contiguous()]


def _discrete(name: str, given: list[object], x: Tensor) -> tuple[Weights, Weights]:
    """The data stays where it is. The scales are few, and are gathered."""
    weights = [
        _checked(f"{name}[{index}]", "[out, in]", weight, x, rank=2)
        for index, weight in enumerate(given)
    ]
    first = weights[0]
    for index, weight in enumerate(weights):
        blackwell.require_alike(name, index, weight, first, "shape", "format")
        if (weight.source is None) != (first.source is None):
            raise ValueError(
                f"{name}[{index}]: expected requires_grad {first.source is not None}, "
                f"as {name}[0], got {weight.source is not None}"
            )
    data = [_data(weight) for weight in weights]
    sources = [weight.source for weight in weights if weight.source is not None]
    if first.format == SQUARE:
        return [*data, torch.stack([_square_scales(weight) for weight in weights])], sources

    _, buffer = blackwell.pack(name, weights, [weight.data.contiguous() for weight in weights])
    amax = [weight.amax for weight in weights if weight.amax is not None]
    scales = buffer.view(len(weights), *first.scales.shape)
    return [*data, *_microscales(scales, torch.stack(amax) if amax else None)], sources


def _both_copies(
    name: str, layout: str, copies: WeightCopies, x: Tensor
) -> tuple[Weights, Weights]:
    rowwise, sources = quantized(f"{name}.rowwise", layout, copies.rowwise, x)
    columnwise, _ = quantized(f"{name}.columnwise", layout, copies.columnwise, x)
    for way, copy in (("rowwise", copies.rowwise), ("columnwise", copies.columnwise)):
        first = copy if isinstance(copy, QuantizedTensor) else copy[0]
        if first.format != MXFP8 or first.columnwise != (way == "columnwise"):
            raise ValueError(f"{name}.{way}: expected {way} {MXFP8}, got {first}")
    if (got := shape_of(columnwise)) != shape_of(rowwise):
        raise ValueError(f"{name}.columnwise: expected shape {shape_of(rowwise)}, got {got}")
    return rowwise + columnwise, sources
