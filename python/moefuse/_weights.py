"""From the forms in which callers give a weight to the list of tensors that a layer takes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import ParameterList

from moefuse import _inputs
from moefuse._layouts import Weights
from moefuse._quantizers import SQUARE, blocks_in
from moefuse.quantized import QuantizedTensor

ExpertWeights = (
    Tensor | Sequence[Tensor] | ParameterList | QuantizedTensor | Sequence[QuantizedTensor]
)
"""[E, out, in], or a list of E matrices at any addresses. Either may be quantized."""


def leaves(
    name: str, layout: str, weights: ExpertWeights, x: Tensor, dtype: torch.dtype | None
) -> Weights:
    """`dtype` is autocast's."""
    if isinstance(weights, Tensor):
        _inputs.check_tensor(name, weights, x)
        if weights.ndim <= 2:  # or it would pass for a list of one matrix
            raise ValueError(f"{name}: expected shape {layout}, got {list(weights.shape)}")
        return [_inputs.cast(weights, dtype)]
    if isinstance(weights, QuantizedTensor):
        source = [] if weights.source is None else [weights.source]
        return [*quantized(name, layout, weights, x), *source]

    if not isinstance(weights, (list, tuple, ParameterList)) or hasattr(weights, "gate"):
        raise TypeError(
            f"{name}: expected a tensor or a list of matrices, got {type(weights).__name__}"
        )
    if len(weights) == 0:
        raise ValueError(f"{name}: expected a matrix for each expert, got an empty list")
    matrices, device = list(weights), x.device
    if isinstance(matrices[0], QuantizedTensor):
        return _discrete_quantized(name, matrices, x)
    for index, matrix in enumerate(matrices):
        is_dense = isinstance(matrix, Tensor) and matrix.layout == torch.strided
        if not is_dense or matrix.device != device or matrix.ndim != 2:
            _inputs.check_tensor(f"{name}[{index}]", matrix, x)
            raise ValueError(f"{name}[{index}]: expected a matrix, got shape {list(matrix.shape)}")
    return matrices if dtype is None else [_inputs.cast(matrix, dtype) for matrix in matrices]


def quantized(name: str, layout: str, weight: object, x: Tensor, rank: int = 3) -> Weights:
    """Its data and scales, both as [..., out, in] and without padding."""
    if not isinstance(weight, QuantizedTensor):
        raise TypeError(f"{name}: expected a QuantizedTensor, got {type(weight).__name__}")
    if weight.format != SQUARE:
        raise TypeError(f"{name}: expected format {SQUARE} for a weight, got {weight.format}")
    if weight.counts is not None:
        raise ValueError(f"{name}: expected a weight quantized without counts, got one with them")
    if len(weight.shape) != rank:
        raise ValueError(f"{name}: expected shape {layout}, got {list(weight.shape)}")
    _inputs.check_tensor(name, weight.data, x)
    data, scales = weight.data, weight.scales[..., : blocks_in(weight.data.shape[-1])]
    return [data.mT, scales.mT] if weight.columnwise else [data, scales]


def _discrete_quantized(name: str, weights: list[QuantizedTensor], x: Tensor) -> Weights:
    """The data stays where it is. The scales are few, and are gathered."""
    arrays = [
        quantized(f"{name}[{index}]", "[out, in]", weight, x, rank=2)
        for index, weight in enumerate(weights)
    ]
    first = weights[0]
    for index, weight in enumerate(weights):
        for what, expected, got in (
            ("shape", list(first.shape), list(weight.shape)),
            ("requires_grad", first.source is not None, weight.source is not None),
        ):
            if got != expected:
                raise ValueError(
                    f"{name}[{index}]: expected {what} {expected}, as {name}[0], got {got}"
                )
    sources = [weight.source for weight in weights if weight.source is not None]
    return [*[data for data, _ in arrays], torch.stack([scales for _, scales in arrays]), *sources]
