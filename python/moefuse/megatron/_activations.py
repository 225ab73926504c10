"""The op between the two linears, from a TransformerConfig."""

import math
from functools import partial

import torch
from megatron.core import activations
from megatron.core.fusions import fused_bias_geglu
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from moefuse.activations import Activation, ClampedGeGLU, GeGLU, ReLU2, SwiGLU
from moefuse.megatron._config import refusal
from moefuse.ops._activations import ScaledActivation
from moefuse.ops._operation import Operation

# Functions that are x * sigmoid(alpha * x), and their alpha.
_SIGMOID_SLOPES = (
    (functional.silu, 1.0),
    (activations.quick_gelu, 1.702),
    (fused_bias_geglu.quick_gelu, 1.702),
)


def _is_tanh_gelu(function: object) -> bool:
    if isinstance(function, partial):
        return function.func is functional.gelu and function.keywords == {"approximate": "tanh"}
    return function is activations.fast_gelu


def _recognize(config: TransformerConfig) -> Activation | None:
    """By the function's identity, so that nothing is taken for what it only resembles."""
    function, run = config.activation_func, config.moe_mlp_glu_interleave_size
    if config.activation_func_tanh_clamp_scale is not None:
        return None
    if not config.gated_linear_unit:
        return ReLU2() if function is activations.squared_relu else None
    if run not in (None, 1) and run % 8:
        return None
    limit, offset = config.activation_func_clamp_value, config.glu_linear_offset
    if limit is None and offset == 0:
        if function is functional.silu:
            return SwiGLU(run)
        if _is_tanh_gelu(function):
            return GeGLU(run)
    for known, alpha in _SIGMOID_SLOPES:
        if function is known:
            return ClampedGeGLU(math.inf if limit is None else limit, alpha, offset, run)
    return None


class ConfigActivation(Operation):
    """Any activation that a config can describe, in PyTorch's operators. Like the library's, it
    computes in FP32, rounds once, and keeps only its inputs for the backward pass."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, z: Tensor, probs: Tensor | None) -> Tensor:
        """`z` is [R, 2F], or [R, F] without a gate."""
        h: Tensor = checkpoint(
            self._scaled, z, probs, use_reentrant=False, preserve_rng_state=False
        )
        return h

    def _scaled(self, z: Tensor, probs: Tensor | None) -> Tensor:
        h = (self._gated if self.config.gated_linear_unit else self._plain)(z.float())
        return (h if probs is None else h * probs[:, None]).to(z.dtype)

    def _plain(self, z: Tensor) -> Tensor:
        scale = self.config.activation_func_tanh_clamp_scale
        h: Tensor = self.config.activation_func(
            z if scale is None else activations.tanh_soft_clamp(z, scale)
        )
        return h

    def _gated(self, z: Tensor) -> Tensor:
        config = self.config
        h: Tensor
        run = config.moe_mlp_glu_interleave_size or z.shape[1] // 2
        gate, up = (half.flatten(1) for half in z.unflatten(1, (-1, 2, run)).unbind(2))
        offset, limit = config.glu_linear_offset, config.activation_func_clamp_value
        if (gate_scale := config.activation_func_tanh_clamp_scale) is not None:
            up_scale = config.activation_func_tanh_clamp_scale_linear
            h = activations.situ_glu(torch.cat([gate, up], 1), gate_scale, up_scale, offset)
        else:
            if limit is not None:
                gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            h = config.activation_func(gate) * (up + offset)
        return h


def activation_op(config: TransformerConfig) -> Operation:
    activation = _recognize(config)
    # Transformer Engine's modules are not quite the config's functions: its GELU is the tanh form.
    if config.use_te_activation_func and not isinstance(activation, SwiGLU):
        raise refusal("use_te_activation_func", "False with any activation but SwiGLU", True)
    if activation is None:
        return ConfigActivation(config)
    return ScaledActivation(activation, activation_recompute_in_mlp=False)
