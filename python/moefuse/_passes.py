"""Each of the library's passes as a function of tensors: the kernels of the PyTorch operators.

Rows are 2D here. The `allocate_` functions make a pass's results, and so serve as its fake kernel.
`wanted` says for each name of a `_GRADIENTS` tuple whether to compute it; a backward pass returns
just those. `y` and `dx` are the caller's own buffers for those results.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from moefuse import _bridge, _layouts, _library
from moefuse._bridge import Layer, run
from moefuse._layouts import Weights, readable
from moefuse._library import library, pack

LINEAR_GRADIENTS = ("x", "bias", "bias_scale", "w")
ACTIVATION_GRADIENTS = ("x", "probs")
MLP_GRADIENTS = ("x", "probs", "b1", "b2", "bias_scale", "w1", "w1_up", "w2", "z", "h")


def _allocate_like(operand: Tensor | Weights) -> Tensor:
    """The gradient of weights is packed even if they are not, and transposed if they are."""
    if isinstance(operand, Tensor):
        return operand.new_empty(*operand.shape)
    experts, rows, columns = _layouts.packed_shape(operand)
    if _layouts.is_transposed(operand[0]):
        return operand[0].new_empty(experts, columns, rows).mT
    return operand[0].new_empty(experts, rows, columns)


def _allocate_gradients(
    names: Sequence[str], like: Sequence[Any], wanted: Sequence[bool], dx: Tensor | None = None
) -> dict[str, Tensor]:
    return {
        name: dx if name == "x" and dx is not None else _allocate_like(operand)
        for name, operand, is_wanted in zip(names, like, wanted, strict=True)
        if is_wanted
    }


def _pack_gradients(fields: Sequence[str], gradients: dict[str, Tensor]) -> bytes:
    return pack(*map(gradients.get, fields))


# ---- Grouped linear ----


def linear_layer(x: Any, counts: Any, bias: Any, bias_scale: Any, w: Any) -> Layer:
    operands = x, w, counts, bias, bias_scale
    return Layer(_library.LINEAR, operands, library.moefuse_linear_workspace)


def allocate_linear(x: Tensor, *inputs: Any) -> Tensor:
    w = inputs[-1]
    return x.new_empty(x.shape[0], w[0].shape[-2])


def linear(*inputs: Any, y: Tensor | None = None) -> Tensor:
    layer = linear_layer(*inputs)
    y = allocate_linear(*inputs) if y is None else y
    run(library.moefuse_linear_forward, y, layer.workspace_bytes, layer.struct, pack(y))
    return y


def allocate_linear_backward(
    dy: Tensor, wanted: Sequence[bool], *inputs: Any, dx: Tensor | None = None
) -> dict[str, Tensor]:
    x, _counts, *parameters = inputs
    return _allocate_gradients(LINEAR_GRADIENTS, (x, *parameters), wanted, dx)


def linear_backward(
    dy: Tensor, wanted: Sequence[bool], *inputs: Any, dx: Tensor | None = None
) -> list[Tensor]:
    layer, dy = linear_layer(*inputs), readable(dy)
    gradients = allocate_linear_backward(dy, wanted, *inputs, dx=dx)
    structs = layer.struct, pack(dy), _pack_gradients(_library.LINEAR_GRADIENTS, gradients)
    run(library.moefuse_linear_backward, dy, layer.workspace_bytes, *structs)
    return list(gradients.values())


def weight_gradient(x: Tensor, dy: Tensor, counts: Tensor, dw: Weights, accumulate: bool) -> None:
    operands = x, dy, counts, dw, _library.FLAG.pack(accumulate)
    layer = Layer(_library.WEIGHT_GRADIENT, operands, library.moefuse_weight_gradient_workspace)
    run(library.moefuse_weight_gradient_run, x, layer.workspace_bytes, layer.struct)
    if "dw" in layer.copies:
        for target, written in zip(dw, layer.copies["dw"], strict=True):
            target.copy_(written)


# ---- Scaled activation ----


def _check_activation(layer: bytes, _workspace_bytes: object) -> int:
    status: int = library.moefuse_scaled_activation_check(layer)
    return status


def activation_layer(x: Any, probs: Any, _width: int, *settings: float) -> Layer:
    operands = x, probs, _library.ACTIVATION.pack(*settings)
    return Layer(_library.SCALED_ACTIVATION, operands, _check_activation)


def allocate_activation(x: Tensor, _probs: Tensor | None, width: int, *_: float) -> Tensor:
    return x.new_empty(x.shape[0], width)


def activation(*inputs: Any) -> Tensor:
    layer = activation_layer(*inputs)
    y = allocate_activation(*inputs)
    run(library.moefuse_scaled_activation_forward, y, 0, layer.struct, pack(y))
    return y


def allocate_activation_backward(
    dy: Tensor, wanted: Sequence[bool], *inputs: Any
) -> dict[str, Tensor]:
    return _allocate_gradients(ACTIVATION_GRADIENTS, inputs[:2], wanted)


def activation_backward(dy: Tensor, wanted: Sequence[bool], *inputs: Any) -> list[Tensor]:
    layer, dy = activation_layer(*inputs), readable(dy)
    gradients = allocate_activation_backward(dy, wanted, *inputs)
    structs = (
        layer.struct,
        pack(dy),
        _pack_gradients(_library.SCALED_ACTIVATION_GRADIENTS, gradients),
    )
    run(library.moefuse_scaled_activation_backward, dy, 0, *structs)
    return list(gradients.values())


# ---- Grouped MLP ----


def mlp_layer(*inputs: Any) -> Layer:
    x, counts, probs, b1, b2, bias_scale, w1, w1_up, w2, *settings = inputs
    activation = _library.ACTIVATION.pack(*settings)
    operands = x, w1, w2, counts, probs, b1, b2, bias_scale, activation, w1_up or None
    return Layer(_library.MLP, operands, library.moefuse_mlp_forward_workspace)


def allocate_mlp(keep_z: bool, *inputs: Any, y: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Without `keep_z`, z has no rows."""
    x, w1, w1_up = inputs[0], inputs[6], inputs[7]
    rows, hidden = x.shape
    z = x.new_empty(rows if keep_z else 0, w1[0].shape[-2] * (2 if w1_up else 1))
    return x.new_empty(rows, hidden) if y is None else y, z


def mlp(keep_z: bool, *inputs: Any, y: Tensor | None = None) -> tuple[Tensor, Tensor]:
    layer = mlp_layer(*inputs)
    y, z = allocate_mlp(keep_z, *inputs, y=y)
    kept = pack(z if keep_z else None)
    run(library.moefuse_mlp_forward, y, layer.workspace_bytes, layer.struct, pack(y), kept)
    return y, z


def allocate_mlp_backward(
    dy: Tensor, z: Tensor, wanted: Sequence[bool], *inputs: Any, dx: Tensor | None = None
) -> dict[str, Tensor]:
    x, _counts, *parameters, w2 = inputs[:9]
    like_h = z[:, : w2[0].shape[-1]]
    return _allocate_gradients(MLP_GRADIENTS, (x, *parameters, w2, z, like_h), wanted, dx)


def mlp_backward(
    dy: Tensor, z: Tensor, wanted: Sequence[bool], *inputs: Any, dx: Tensor | None = None
) -> list[Tensor]:
    layer = mlp_layer(*inputs)
    dy, z = readable(dy), readable(z)  # a saved-tensor hook may have moved z
    gradients = allocate_mlp_backward(dy, z, wanted, *inputs, dx=dx)
    results = _pack_gradients(_library.MLP_GRADIENTS, gradients)
    size = _bridge.workspace_bytes(library.moefuse_mlp_backward_workspace, layer.struct, results)
    kept = pack(z if z.shape[0] == dy.shape[0] else None)
    run(library.moefuse_mlp_backward, dy, size, layer.struct, pack(dy), kept, results)
    return list(gradients.values())
