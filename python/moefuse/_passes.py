"""Each of the library's passes as a function of tensors: the kernels of the PyTorch operators.

Rows are 2D here. The `allocate_` functions make a pass's results, and so serve as its fake kernel.
`wanted` says for each name of a `_GRADIENTS` tuple whether to compute it; a backward pass returns
just those. `y` and `dx` are the caller's own buffers for those results.

Under a recipe, a grouped forward pass's last result is x as blocks, without rows unless `keep_x`.
The backward pass takes those for x.
"""

from collections.abc import Sequence
from ctypes import byref, c_char_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse import _bridge, _formats, _layouts, _library, _quantizers
from moefuse._bridge import Entry, Layer, Operand, run
from moefuse._formats import blocks_in
from moefuse._layouts import Weights, arrays_of, readable, sides
from moefuse._library import PACKED_RECIPES, RECIPES, library, pack

LINEAR_GRADIENTS = ("x", "bias", "bias_scale", "w", "dy_blocks")
ACTIVATION_GRADIENTS = ("x", "probs")
MLP_GRADIENTS = ("x", "probs", "b1", "b2", "bias_scale", "w1", "w1_up", "w2", "z", "h", "dy_blocks")
MOE_GRADIENTS = ("x", "probs", "b1", "b2", "w1", "w1_up", "w2")


class _Rows(NamedTuple):
    """A matrix of the batch that is yet to be made: `parts` of `width` side by side. With a recipe
    it is made as that recipe's blocks."""

    width: int
    parts: int = 1
    recipe: int = 0

    def allocate(self, like: Tensor, rows: int, counts: Tensor) -> Tensor:
        kind = RECIPES[self.recipe].kind
        if kind == _library.NO_RECIPE:
            return like.new_empty(rows, self.parts * self.width)
        row_blocks = _formats.most_row_blocks(rows, counts.numel())
        if kind == _library.FP8_BLOCK:
            shape = row_blocks, self.parts * blocks_in(self.width), _library.BLOCK_BYTES
            return like.new_empty(shape, dtype=torch.uint8)
        size = _library.NVFP4_BLOCK_BYTES if kind == _library.NVFP4 else _library.BLOCK_BYTES
        size *= row_blocks * blocks_in(self.parts * self.width)
        return like.new_empty(size + 4 * counts.numel(), dtype=torch.uint8)


def _allocate_like(operand: Tensor | Weights | _Rows, dy: Tensor, counts: Any) -> Tensor:
    """The gradient of weights is packed even if they are not, and transposed if they are."""
    if isinstance(operand, Tensor):
        return operand.new_empty(*operand.shape)
    if isinstance(operand, _Rows):
        return operand.allocate(dy, dy.shape[0], counts)
    values, *_ = arrays_of(operand)
    experts, (rows, columns) = _layouts.packed_shape(values)[0], sides(values)
    if _layouts.is_transposed(values[0]):
        return dy.new_empty(experts, columns, rows).mT
    return dy.new_empty(experts, rows, columns)


def _allocate_gradients(
    names: Sequence[str],
    like: Sequence[Any],
    wanted: Sequence[bool],
    dy: Tensor,
    counts: Tensor | None = None,
    dx: Tensor | None = None,
) -> dict[str, Tensor]:
    return {
        name: dx if name == "x" and dx is not None else _allocate_like(operand, dy, counts)
        for name, operand, is_wanted in zip(names, like, wanted, strict=True)
        if is_wanted
    }


def _pack_gradients(fields: Sequence[str], gradients: dict[str, Tensor]) -> bytes:
    return pack(*map(gradients.get, fields))


def _random_key(dy: Tensor, recipe: int) -> Tensor | None:
    kind, *_, no_stochastic_rounding = RECIPES[recipe]
    is_needed = kind == _library.NVFP4 and not no_stochastic_rounding
    return _quantizers.draw_random_key(dy) if is_needed else None


def _allocate_x_blocks(keep_x: bool, recipe: int, x: Tensor, counts: Tensor) -> Tensor:
    return _Rows(x.shape[1], recipe=recipe).allocate(x, x.shape[0] if keep_x else 0, counts)


def _imagined_x(dy: Tensor, w: Weights) -> bytes:
    return _bridge.imagined((dy.shape[0], sides(w)[1]), dy.dtype, dy.get_device())


def _text(entry: Entry, layer: Layer) -> str:
    text = c_char_p()
    _library.check(entry(layer.struct, byref(text)))
    return (text.value or b"").decode()


# ---- Grouped linear ----


def linear_layer(*inputs: Any, x_blocks: Tensor | None = None, key: Tensor | None = None) -> Layer:
    x, counts, bias, bias_scale, w, recipe = inputs
    w, scales, amax = arrays_of(w)
    operands = x, w, counts, bias, bias_scale, PACKED_RECIPES[recipe], scales, x_blocks, amax, key
    return Layer(_library.LINEAR, operands, library.moefuse_linear_workspace)


def _allocate_linear_output(x: Tensor, *inputs: Any) -> Tensor:
    w = inputs[-2]
    return x.new_empty(x.shape[0], sides(w)[0])


def allocate_linear(keep_x: bool, *inputs: Any) -> list[Tensor]:
    x, counts, *_, recipe = inputs
    y = _allocate_linear_output(*inputs)
    return [y, _allocate_x_blocks(keep_x, recipe, x, counts)] if recipe else [y]


def linear(keep_x: bool, *inputs: Any, y: Tensor | None = None) -> list[Tensor]:
    x, counts, *_, recipe = inputs
    x_blocks = _allocate_x_blocks(keep_x, recipe, x, counts) if recipe else None
    layer = linear_layer(*inputs, x_blocks=x_blocks if keep_x else None)
    y = _allocate_linear_output(*inputs) if y is None else y
    run(library.moefuse_linear_forward, y, layer.workspace_bytes, layer.struct, pack(y))
    return [y] if x_blocks is None else [y, x_blocks]


def allocate_linear_backward(
    dy: Tensor, wanted: Sequence[bool], *inputs: Any, dx: Tensor | None = None
) -> dict[str, Tensor]:
    _x, counts, bias, bias_scale, w, recipe = inputs
    like = _Rows(sides(w)[1]), bias, bias_scale, w, _Rows(dy.shape[1], recipe=recipe)
    return _allocate_gradients(LINEAR_GRADIENTS, like, wanted, dy, counts, dx)


def linear_backward(
    dy: Tensor, wanted: Sequence[bool], *inputs: Any, dx: Tensor | None = None
) -> list[Tensor]:
    dy = readable(dy)
    gradients = allocate_linear_backward(dy, wanted, *inputs, dx=dx)
    results = _pack_gradients(_library.LINEAR_GRADIENTS, gradients)
    x, *others, w, recipe = inputs
    if recipe:
        x_blocks = x if "w" in gradients else None
        key = _random_key(dy, recipe)
        layer = linear_layer(_imagined_x(dy, w), *others, w, recipe, x_blocks=x_blocks, key=key)
    else:
        layer = linear_layer(*inputs)
    size = _bridge.workspace_bytes(library.moefuse_linear_backward_workspace, layer.struct, results)
    run(library.moefuse_linear_backward, dy, size, layer.struct, pack(dy), results)
    return list(gradients.values())


def weight_gradient(
    x: Tensor, dy: Tensor, counts: Tensor, recipe: int, dw: Weights, accumulate: bool
) -> None:
    operands = x, dy, counts, dw, _library.GRADIENT_SETTINGS.pack(accumulate, *RECIPES[recipe])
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
    return _allocate_gradients(ACTIVATION_GRADIENTS, inputs[:2], wanted, dy)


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


def _mlp_operands(
    inputs: Sequence[Any], x_blocks: Tensor | None, key: Tensor | None
) -> tuple[Operand, ...]:
    x, counts, probs, b1, b2, bias_scale, w1, w1_up, w2, recipe, *settings = inputs
    (w1, s1, amax1), (w1_up, s_up, _), (w2, s2, amax2) = map(arrays_of, (w1, w1_up, w2))
    if s1 is not None and s_up is not None and s1.stride() != s_up.stride():
        s1, s_up = s1.contiguous(), s_up.contiguous()
    activation = _library.ACTIVATION.pack(*settings)
    return (
        *(x, w1, w2, counts, probs, b1, b2, bias_scale, activation, w1_up or None),
        *(PACKED_RECIPES[recipe], s1, s_up, s2, x_blocks, amax1, amax2, key),
    )


def mlp_layer(*inputs: Any, x_blocks: Tensor | None = None, key: Tensor | None = None) -> Layer:
    operands = _mlp_operands(inputs, x_blocks, key)
    return Layer(_library.MLP, operands, library.moefuse_mlp_forward_workspace)


def mlp_unfused_steps(layer: Layer) -> str:
    return _text(library.moefuse_mlp_unfused_steps, layer)


def _z_width(w1: Weights, w1_up: Weights) -> int:
    return sides(w1)[0] * (2 if w1_up else 1)


def _allocate_y_and_z(keep_z: bool, *inputs: Any, y: Tensor | None = None) -> list[Tensor]:
    """Without `keep_z`, z has no rows."""
    x, w1, w1_up = inputs[0], inputs[6], inputs[7]
    rows, hidden = x.shape
    z = x.new_empty(rows if keep_z else 0, _z_width(w1, w1_up))
    return [x.new_empty(rows, hidden) if y is None else y, z]


def allocate_mlp(keep_x: bool, keep_z: bool, *inputs: Any) -> list[Tensor]:
    results, recipe = _allocate_y_and_z(keep_z, *inputs), inputs[9]
    return [*results, _allocate_x_blocks(keep_x, recipe, *inputs[:2])] if recipe else results


def mlp(keep_x: bool, keep_z: bool, *inputs: Any, y: Tensor | None = None) -> list[Tensor]:
    recipe = inputs[9]
    x_blocks = _allocate_x_blocks(keep_x, recipe, *inputs[:2]) if recipe else None
    layer = mlp_layer(*inputs, x_blocks=x_blocks if keep_x else None)
    y, z = _allocate_y_and_z(keep_z, *inputs, y=y)
    kept = pack(z if keep_z else None)
    run(library.moefuse_mlp_forward, y, layer.workspace_bytes, layer.struct, pack(y), kept)
    return [y, z] if x_blocks is None else [y, z, x_blocks]


def allocate_mlp_backward(
    dy: Tensor, z: Tensor, wanted: Sequence[bool], *inputs: Any, dx: Tensor | None = None
) -> dict[str, Tensor]:
    _x, counts, *parameters, w1, w1_up, w2, recipe = inputs[:10]
    like = (
        *(dy, *parameters, w1, w1_up, w2),
        _Rows(sides(w1)[0], 2 if w1_up else 1, recipe),
        _Rows(sides(w2)[1], recipe=recipe),
        _Rows(dy.shape[1], recipe=recipe),
    )
    return _allocate_gradients(MLP_GRADIENTS, like, wanted, dy, counts, dx)


def mlp_backward(
    dy: Tensor, z: Tensor, wanted: Sequence[bool], *inputs: Any, dx: Tensor | None = None
) -> list[Tensor]:
    dy, z = readable(dy), readable(z)  # a saved-tensor hook may have moved z
    gradients = allocate_mlp_backward(dy, z, wanted, *inputs, dx=dx)
    results = _pack_gradients(_library.MLP_GRADIENTS, gradients)
    if inputs[9]:  # a recipe, under which only the shape of x matters, and dy has it too
        x_blocks = inputs[0] if "w1" in gradients or "w1_up" in gradients else None
        layer = mlp_layer(dy, *inputs[1:], x_blocks=x_blocks, key=_random_key(dy, inputs[9]))
    else:
        layer = mlp_layer(*inputs)
    size = _bridge.workspace_bytes(library.moefuse_mlp_backward_workspace, layer.struct, results)
    kept = pack(z if z.shape[0] == dy.shape[0] else None)
    run(library.moefuse_mlp_backward, dy, size, layer.struct, pack(dy), kept, results)
    return list(gradients.values())


# ---- Routed MLP ----


def moe_layer(*inputs: Any, key: Tensor | None = None) -> Layer:
    x, expert_ids, probs, b1, b2, *others, slot_capacity = inputs
    experts = _mlp_operands((x, None, probs, b1, b2, None, *others), None, key)
    operands = *experts, expert_ids, _library.SLOT_CAPACITY.pack(slot_capacity)
    return Layer(_library.MOE, operands, library.moefuse_moe_forward_workspace)


def _moe_rows(inputs: Sequence[Any]) -> Any:
    slots, slot_capacity = inputs[1].numel(), inputs[-1]
    return torch.sym_min(slots, slot_capacity) if slot_capacity else slots


def moe_configuration(*inputs: Any) -> str:
    return _text(library.moefuse_moe_configuration, moe_layer(*inputs))


def allocate_moe(keep_z: bool, *inputs: Any) -> list[Tensor]:
    """Without `keep_z`, z has no rows."""
    x, _ids, _probs, _b1, _b2, w1, w1_up = inputs[:7]
    z = x.new_empty(_moe_rows(inputs) if keep_z else 0, _z_width(w1, w1_up))
    return [x.new_empty(x.shape), z]


def moe(keep_z: bool, *inputs: Any) -> list[Tensor]:
    layer = moe_layer(*inputs)
    y, z = allocate_moe(keep_z, *inputs)
    kept = pack(z if keep_z else None)
    run(library.moefuse_moe_forward, y, layer.workspace_bytes, layer.struct, pack(y), kept)
    return [y, z]


def allocate_moe_backward(
    dy: Tensor, _z: Tensor, wanted: Sequence[bool], *inputs: Any
) -> dict[str, Tensor]:
    return _allocate_gradients(MOE_GRADIENTS, (dy, *inputs[2:8]), wanted, dy)


def moe_backward(dy: Tensor, z: Tensor, wanted: Sequence[bool], *inputs: Any) -> list[Tensor]:
    dy, z = readable(dy), readable(z)
    gradients = allocate_moe_backward(dy, z, wanted, *inputs)
    results = _pack_gradients(_library.MLP_GRADIENTS, gradients)
    layer = moe_layer(*inputs, key=_random_key(dy, inputs[8]))
    size = _bridge.workspace_bytes(library.moefuse_moe_backward_workspace, layer.struct, results)
    kept = pack(z if z.shape[0] == _moe_rows(inputs) else None)
    run(library.moefuse_moe_backward, dy, size, layer.struct, pack(dy), kept, results)
    return list(gradients.values())
