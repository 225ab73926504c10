"""Importing this lets transformers' models take `experts_implementation="moefuse"`."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moefuse.activations import Activation
from moefuse.hf import _experts, _gates

__all__ = ["describe_gates"]

ALL_EXPERTS_FUNCTIONS.register("moefuse", _experts.forward)
ALL_FP8_EXPERTS_FUNCTIONS.register("moefuse", _experts.forward)


def describe_gates(model: nn.Module) -> dict[str, Activation | None]:
    """For each module of experts by name, the activation that is fused for its gate.

    None means that the gate runs as it is between two grouped GEMMs: it is none of moefuse's, or
    each expert's result is normed.
    """
    modules: Iterable[tuple[str, Any]] = model.named_modules()
    return {
        name: _gates.recognize(module, module.down_proj.shape[1 if module.is_transposed else 2])
        for name, module in modules
        if hasattr(module, "_apply_gate") and hasattr(module, "has_gate")
    }
