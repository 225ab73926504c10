"""Getting the experts into a model's spec."""

import copy
import dataclasses
from functools import partial
from typing import Any, TypeVar

from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from moefuse.megatron._experts import GroupedExperts

Spec = TypeVar("Spec")


def replace_experts(spec: Spec) -> Spec:
    """A spec like this one, whose MoE layers build GroupedExperts. The original is left as it is.

    It may be that of an MoE layer, a transformer layer, a block or a hybrid stack.
    """
    replaced: Spec = _replaced(spec)
    # A block is one pipeline stage, whose layers may all be dense.
    if replaced is spec and not isinstance(spec, TransformerBlockSubmodules):
        raise ValueError(
            f"spec: expected one with an MoE layer, got a {type(spec).__name__} without any"
        )
    return replaced


def _replaced(node: Any) -> Any:
    """The same object if it holds no MoE layer, so that only the paths to those are copied."""
    if isinstance(node, MoESubmodules):
        return dataclasses.replace(node, experts=GroupedExperts)
    if isinstance(node, partial):
        parts = node.func, node.args, node.keywords
        function, arguments, keywords = new = _replaced(parts)
        return node if new is parts else partial(function, *arguments, **keywords)
    if type(node) in (list, tuple):
        items = [_replaced(item) for item in node]
        is_same = all(new is old for new, old in zip(items, node, strict=True))
        return node if is_same else type(node)(items)
    if isinstance(node, dict):
        values = list(node.values())
        return node if (new := _replaced(values)) is values else dict(zip(node, new, strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        fields = vars(node)
        if (new := _replaced(fields)) is not fields:
            node = copy.copy(node)
            vars(node).update(new)
    return node
