"""The layers as PyTorch operators on 2D rows, with their fake kernels and autograd formulas.

A forward operator takes the layer's tensors in the order of its C struct, then its settings. The
backward operator takes dy, what the forward pass kept, the same arguments, and for each tensor
whether its gradient is wanted. It returns just the wanted ones.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from moefuse import _bridge, _library
from moefuse._library import library

_LINEAR_TENSORS = ("x", "w", "counts", "bias", "bias_scale")
_LINEAR_SCHEMA = "Tensor x, Tensor w, Tensor counts, Tensor? bias, Tensor? bias_scale"
_MLP_TENSORS = ("x", "w1", "w2", "counts", "probs", "b1", "b2", "bias_scale")
_MLP_SCHEMA = (
    "Tensor x, Tensor w1, Tensor w2, Tensor counts, Tensor? probs, Tensor? b1, Tensor? b2, "
    "Tensor? bias_scale, int kind, int interleave, float limit, float alpha, float offset"
)

_linear_workspace = partial(_bridge.workspace_bytes, library.moefuse_linear_workspace)
_mlp_forward_workspace = partial(_bridge.workspace_bytes, library.moefuse_mlp_forward_workspace)
_mlp_backward_workspace = partial(_bridge.workspace_bytes, library.moefuse_mlp_backward_workspace)

_registry = torch.library.Library("moefuse", "DEF")


def _register(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any],
    save: Callable[..., None] | None = None,
) -> Any:
    name = _registry.define(schema)
    for device in ("CPU", "CUDA"):
        _registry.impl(name, kernel, device)
    operator = getattr(torch.ops.moefuse, name).default
    torch.library.register_fake(operator, fake, lib=_registry)
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_registry)
    return operator


def _named(names: Sequence[str], arguments: Sequence[Any]) -> _bridge.NamedTensors:
    return dict(zip(names, arguments, strict=False))


def _spread(gradients: Sequence[torch.Tensor], wanted: Sequence[bool]) -> tuple[Any, ...]:
    remaining = iter(gradients)
    return tuple(next(remaining) if is_wanted else None for is_wanted in wanted)


def _refuse_second_derivative(*_: Any) -> None:
    raise NotImplementedError("moefuse has no second derivatives")


# ---- Grouped linear ----


def _linear_inputs(arguments: Sequence[Any]) -> _bridge.NamedTensors:
    tensors = _named(_LINEAR_TENSORS, arguments)
    return _bridge.readable_inputs(_library.Linear, tensors, _linear_workspace)


def _linear_output(x: torch.Tensor, w: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape[0], w.shape[1])


def _linear_forward(*arguments: Any) -> torch.Tensor:
    inputs = _linear_inputs(arguments)
    layer = _bridge.views(_library.Linear, inputs)
    size = _linear_workspace(layer)
    y = _linear_output(*arguments)
    _bridge.run(library.moefuse_linear_forward, y, size, layer, _bridge.view("y", y))
    return y


def _linear_gradients(_dy: torch.Tensor, *arguments: Any) -> dict[str, torch.Tensor]:
    return _bridge.empty_gradients(_named(_LINEAR_TENSORS, arguments), wanted=arguments[-1])


def _linear_backward(dy: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    inputs = _linear_inputs(arguments)
    layer = _bridge.views(_library.Linear, inputs)
    dy = _bridge.readable(dy)
    gradients = _linear_gradients(dy, *arguments)
    wanted = _bridge.views(_library.LinearGradients, gradients)
    size = _linear_workspace(layer)
    _bridge.run(library.moefuse_linear_backward, dy, size, layer, _bridge.view("dy", dy), wanted)
    return list(gradients.values())


def _save_linear(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate_linear(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
    wanted = ctx.needs_input_grad
    return _spread(grouped_linear_backward(dy, *ctx.saved_tensors, wanted), wanted)


grouped_linear = _register(
    f"grouped_linear({_LINEAR_SCHEMA}) -> Tensor",
    _linear_forward,
    _linear_output,
    _differentiate_linear,
    _save_linear,
)
grouped_linear_backward = _register(
    f"grouped_linear_backward(Tensor dy, {_LINEAR_SCHEMA}, bool[] wanted) -> Tensor[]",
    _linear_backward,
    lambda *arguments: list(_linear_gradients(*arguments).values()),
    _refuse_second_derivative,
)


# ---- Grouped MLP ----


def _mlp_layer(arguments: Sequence[Any]) -> tuple[_library.Mlp, _bridge.NamedTensors]:
    """The C struct, and the tensors that it points into. The last argument is not the layer's."""
    tensors = _named(_MLP_TENSORS, arguments)
    inputs = _bridge.readable_inputs(_library.Mlp, tensors, _mlp_forward_workspace)
    layer = _bridge.views(_library.Mlp, inputs)
    layer.activation = _library.Activation(*arguments[len(_MLP_TENSORS) : -1])
    return layer, inputs


def _mlp_outputs(
    x: torch.Tensor, w1: torch.Tensor, *rest: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    keep_z = rest[-1]
    return x.new_empty(x.shape), x.new_empty(x.shape[0] if keep_z else 0, w1.shape[1])


def _mlp_forward(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    layer, _inputs = _mlp_layer(arguments)
    size = _mlp_forward_workspace(layer)
    y, z = _mlp_outputs(*arguments)
    kept = _bridge.view("z", z if arguments[-1] else None)
    _bridge.run(library.moefuse_mlp_forward, y, size, layer, _bridge.view("y", y), kept)
    return y, z


def _mlp_gradients(_dy: torch.Tensor, _z: Any, *arguments: Any) -> dict[str, torch.Tensor]:
    return _bridge.empty_gradients(_named(_MLP_TENSORS, arguments), wanted=arguments[-1])


def _mlp_backward(dy: torch.Tensor, z: torch.Tensor | None, *arguments: Any) -> list[torch.Tensor]:
    layer, _inputs = _mlp_layer(arguments)
    dy = _bridge.readable(dy)
    z = None if z is None else _bridge.readable(z)  # a saved-tensor hook may have moved it
    gradients = _mlp_gradients(dy, z, *arguments)
    wanted = _bridge.views(_library.MlpGradients, gradients)
    size = _mlp_backward_workspace(layer, wanted)
    upstream, kept = _bridge.view("dy", dy), _bridge.view("z", z)
    _bridge.run(library.moefuse_mlp_backward, dy, size, layer, upstream, kept, wanted)
    return list(gradients.values())


def _save_mlp(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    *layer, keep_z = inputs
    z = output[1]
    ctx.mark_non_differentiable(z)
    ctx.set_materialize_grads(False)  # or autograd would make zeros the size of z
    ctx.save_for_backward(z if keep_z else None, *layer[: len(_MLP_TENSORS)])
    ctx.activation = layer[len(_MLP_TENSORS) :]


def _differentiate_mlp(ctx: Any, dy: torch.Tensor | None, _dz: None) -> tuple[Any, ...]:
    wanted = ctx.needs_input_grad
    if dy is None:
        return (None,) * len(wanted)
    arguments = (*ctx.saved_tensors, *ctx.activation, wanted[: len(_MLP_TENSORS)])
    return _spread(grouped_mlp_backward(dy, *arguments), wanted)


grouped_mlp = _register(
    f"grouped_mlp({_MLP_SCHEMA}, bool keep_z) -> (Tensor, Tensor)",
    _mlp_forward,
    _mlp_outputs,
    _differentiate_mlp,
    _save_mlp,
)
grouped_mlp_backward = _register(
    f"grouped_mlp_backward(Tensor dy, Tensor? z, {_MLP_SCHEMA}, bool[] wanted) -> Tensor[]",
    _mlp_backward,
    lambda *arguments: list(_mlp_gradients(*arguments).values()),
    _refuse_second_derivative,
)
