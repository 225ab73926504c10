"""The forward pass of a module of experts in transformers, on its parameters as they lie."""

from typing import Any

import torch
from torch import Tensor

from moefuse import _inputs, recipes
from moefuse._formats import SQUARE, blocks_in
from moefuse.functional import GateUp, grouped_linear, moe
from moefuse.hf import _gates
from moefuse.quantized import QuantizedTensor
from moefuse.recipes import FP8Block, Recipe

Weight = Tensor | QuantizedTensor
_BLOCK = (128, 128)


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    name = "gate_up_proj" if module.has_gate else "up_proj"
    first, second = getattr(module, name), module.down_proj
    b1, b2 = (
        getattr(module, f"{own}_bias") if module.has_bias else None for own in (name, "down_proj")
    )
    x, recipe = hidden_states, recipes.resolve()

    w1: Weight | GateUp
    w2: Weight
    if first.itemsize == 1:
        _require_fp8_blocks(module, first)
        scales = _scales(module, name)
        w1 = _fp8_gate_up(module, first, scales)
        w2 = _fp8(module, second, _scales(module, "down_proj"))
        if not isinstance(recipe, FP8Block):  # activations get scales like the weights'
            recipe = FP8Block(power_of_two=scales.itemsize == 1)
    else:
        w1, w2 = (first.mT, second.mT) if module.is_transposed else (first, second)
        if _inputs.autocast_dtype(_inputs.device_kind(x)) is None:
            x = x.to(first.dtype)  # a norm may have left it in FP32

    if (activation := _gates.recognize(module, w2.shape[-1])) is None:
        y = _unfused(module, x, w1, w2, top_k_index, top_k_weights, b1, b2, recipe)
    else:
        y = moe(
            x,
            w1,
            w2,
            top_k_index,
            top_k_weights,
            b1=b1,
            b2=b2,
            activation=activation,
            recipe=recipe,
        )
    return y.to(hidden_states.dtype)


def _unfused(
    module: Any,
    x: Tensor,
    w1: Weight | GateUp,
    w2: Weight,
    expert_ids: Tensor,
    probs: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    recipe: Recipe | None,
) -> Tensor:
    """Every index is used once, so no gradient is summed by atomics."""
    experts, (tokens, top_k) = w2.shape[0], expert_ids.shape
    ids = expert_ids.flatten().long()
    ids = ids.where(ids != -1, experts)
    counts = _inputs.count_ids(ids, experts)
    order = ids.argsort(stable=True)
    rows, probs = (
        x[:, None].expand(-1, top_k, -1)[order // top_k, order % top_k],
        probs.flatten()[order],
    )

    if isinstance(w1, GateUp):
        z = torch.cat([grouped_linear(rows, half, counts, recipe=recipe) for half in w1], dim=-1)
    else:
        z = grouped_linear(rows, w1, counts, b1, recipe=recipe)
    h = _gates.gate_of(module)(z)
    if _gates.norms_results(module):
        ids, y = ids[order], grouped_linear(h.to(z.dtype), w2, counts, b2, recipe=recipe)
        y = module._apply_post_expert_norm(y, ids.clamp(max=experts - 1))
        y = y.masked_fill((ids == experts)[:, None], 0) * probs[:, None]
    else:
        h, bias_scale = (h * probs[:, None]).to(z.dtype), None if b2 is None else probs
        y = grouped_linear(h, w2, counts, b2, bias_scale=bias_scale, recipe=recipe)
    return y[order.argsort()].view(tokens, top_k, y.shape[-1]).sum(dim=1)


def _require_fp8_blocks(module: Any, weight: Tensor) -> None:
    advice = "load the model with FineGrainedFP8Config(dequantize=True)"
    if weight.dtype != torch.float8_e4m3fn:
        raise TypeError(f"experts: expected float8_e4m3fn weights, got {weight.dtype}; {advice}")
    if module.block_size is not None and tuple(module.block_size) != _BLOCK:
        raise ValueError(
            f"weight_block_size: expected {_BLOCK} or None, got {module.block_size}; {advice}"
        )
    if module.activation_scheme != "dynamic":
        raise ValueError(
            f"activation_scheme: expected 'dynamic', got {module.activation_scheme!r}; {advice}"
        )


def _scales(module: Any, name: str) -> Tensor:
    """[E, row blocks, column blocks]. Saving a model drops any of those that is 1."""
    experts, _, columns = getattr(module, name).shape
    scales: Tensor = getattr(module, f"{name}_scale_inv")
    return scales.reshape(experts, -1, 1 if module.block_size is None else blocks_in(columns))


def _fp8(module: Any, weight: Tensor, scales: Tensor) -> QuantizedTensor:
    if module.block_size is None:
        scales = scales.expand(-1, *map(blocks_in, weight.shape[1:]))
    return QuantizedTensor(weight, scales, SQUARE)


def _fp8_gate_up(module: Any, weight: Tensor, scales: Tensor) -> QuantizedTensor | GateUp:
    """Gate and up were quantized apart, which shows where a block would span both."""
    width = weight.shape[1] // 2
    rows_each = 1 if module.block_size is None else blocks_in(width)
    are_apart = module.block_size is None or width % _BLOCK[0] != 0
    if module.has_gate and are_apart and scales.shape[1] == 2 * rows_each:
        gate = _fp8(module, weight[:, :width], scales[:, :rows_each])
        return GateUp(gate, _fp8(module, weight[:, width:], scales[:, rows_each:]))
    return _fp8(module, weight, scales)
