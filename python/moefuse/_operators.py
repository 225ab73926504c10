"""The passes as PyTorch operators, which is how compilers and selective checkpointing see them.

_autograd.py gives the forward operators their derivatives.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from moefuse import _passes, _quantizers

registry = torch.library.Library("moefuse", "DEF")

_SETTINGS = "int kind, int interleave, float limit, float alpha, float offset"
_LINEAR = "Tensor x, Tensor counts, Tensor? bias, Tensor? bias_scale, Tensor[] w, int recipe"
_ACTIVATION = f"Tensor x, Tensor? probs, SymInt width, {_SETTINGS}"
_EXPERTS = f"Tensor[] w1, Tensor[] w1_up, Tensor[] w2, int recipe, {_SETTINGS}"
_MLP = (
    "Tensor x, Tensor counts, Tensor? probs, Tensor? b1, Tensor? b2, Tensor? bias_scale, "
    + _EXPERTS
)
_MOE = (
    f"Tensor x, Tensor expert_ids, Tensor? probs, Tensor? b1, Tensor? b2, {_EXPERTS}, "
    "int slot_capacity"
)


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    tags: Sequence[torch.Tag] = (),
) -> Any:
    name = registry.define(schema, tags=tuple(tags))
    operator = getattr(torch.ops.moefuse, name).default
    names = [argument.name for argument in operator._schema.arguments]

    def checked_fake(*arguments: Any) -> Any:
        _require_one_device(dict(zip(names, arguments, strict=True)))
        return fake(*arguments)

    for device in ("CPU", "CUDA"):
        registry.impl(name, kernel, device)
    torch.library.register_fake(operator, checked_fake, lib=registry)
    return operator


def _require_one_device(arguments: dict[str, Any]) -> None:
    """A single meta tensor sends a call to the fake kernel, whose results hold nothing."""
    x = arguments["x"]
    device = (x[0] if isinstance(x, list) else x).device
    for name, argument in arguments.items():
        for tensor in argument if isinstance(argument, list) else [argument]:
            if isinstance(tensor, torch.Tensor) and tensor.is_meta and tensor.device != device:
                raise ValueError(f"{name}: expected device {device}, as x, got meta")


def _refuse_second_derivative(*_: Any) -> None:
    raise NotImplementedError("moefuse has no second derivatives")


def _define_backward(
    schema: str, kernel: Callable[..., Any], allocate: Callable[..., dict[str, torch.Tensor]]
) -> Any:
    operator = define(schema, kernel, lambda *arguments: list(allocate(*arguments).values()))
    torch.library.register_autograd(operator, _refuse_second_derivative, lib=registry)
    return operator


grouped_linear = define(
    f"grouped_linear(bool keep_x, {_LINEAR}) -> Tensor[]", _passes.linear, _passes.allocate_linear
)
grouped_linear_backward = _define_backward(
    f"grouped_linear_backward(Tensor dy, bool[] wanted, {_LINEAR}) -> Tensor[]",
    _passes.linear_backward,
    _passes.allocate_linear_backward,
)
weight_gradient = define(
    "weight_gradient(Tensor x, Tensor dy, Tensor counts, int recipe, Tensor(a!)[] dw,"
    " bool accumulate) -> ()",
    _passes.weight_gradient,
    lambda *_: None,
)
scaled_activation = define(
    f"scaled_activation({_ACTIVATION}) -> Tensor", _passes.activation, _passes.allocate_activation
)
scaled_activation_backward = _define_backward(
    f"scaled_activation_backward(Tensor dy, bool[] wanted, {_ACTIVATION}) -> Tensor[]",
    _passes.activation_backward,
    _passes.allocate_activation_backward,
)
grouped_mlp = define(
    f"grouped_mlp(bool keep_x, bool keep_z, {_MLP}) -> Tensor[]", _passes.mlp, _passes.allocate_mlp
)
grouped_mlp_backward = _define_backward(
    f"grouped_mlp_backward(Tensor dy, Tensor z, bool[] wanted, {_MLP}) -> Tensor[]",
    _passes.mlp_backward,
    _passes.allocate_mlp_backward,
)
moe = define(f"moe(bool keep_z, {_MOE}) -> Tensor[]", _passes.moe, _passes.allocate_moe)
moe_backward = _define_backward(
    f"moe_backward(Tensor dy, Tensor z, bool[] wanted, {_MOE}) -> Tensor[]",
    _passes.moe_backward,
    _passes.allocate_moe_backward,
)
quantize = define(
    "quantize(Tensor[] x, Tensor? counts, Tensor? random_key, int format, bool columnwise,"
    " bool power_of_two, bool hadamard) -> (Tensor, Tensor, Tensor)",
    _quantizers.quantize,
    _quantizers.allocate_quantized,
)
dequantize = define(
    "dequantize(Tensor x, Tensor scales, Tensor? amax, Tensor? counts, SymInt[] shape, int format,"
    " bool columnwise, bool hadamard, bool swizzled, bool transposed) -> Tensor",
    _quantizers.dequantize,
    _quantizers.allocate_dequantized,
)
swizzle = define(
    "swizzle(Tensor[] x, Tensor? counts, SymInt[] descriptions) -> Tensor[]",
    _quantizers.swizzle,
    _quantizers.allocate_swizzled,
)
pack_weights = define(
    "pack_weights(Tensor[] x, Tensor[] scales, int format, bool columnwise, bool swizzled)"
    " -> (Tensor, Tensor)",
    _quantizers.pack_weights,
    _quantizers.allocate_packed,
)
