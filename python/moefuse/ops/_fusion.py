"""Which neighbours in a Sequential run as one fused MLP."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse import _autograd, _inputs, recipes
from moefuse._layouts import Weights
from moefuse.ops import _options
from moefuse.ops._activations import ScaledActivation
from moefuse.ops._linear import GroupedLinear
from moefuse.ops._operation import Operation

_PATTERN: Sequence[type[Operation]] = (GroupedLinear, ScaledActivation, GroupedLinear)
_ALONE = "it is no part of a run of GroupedLinear, scaled activation, GroupedLinear"

Keywords = Mapping[str, Mapping[str, Any]]
"""By an op's key."""


class Link(NamedTuple):
    """One module of a Sequential, and which of the extra inputs are its own."""

    key: str
    op: Any
    begin: int
    end: int


Step = tuple[Sequence[Link], Sequence[Weights] | str]
"""Three links that run fused and their weights, or one link and why it does not."""


class Chain:
    """What follows from a Sequential's modules alone, and so holds for every call."""

    def __init__(self, modules: Sequence[tuple[str, Any]]) -> None:
        self.modules = modules
        self.links: list[Link] = []
        self.num_extra_inputs = 0
        for key, op in modules:
            begin = self.num_extra_inputs
            self.num_extra_inputs += op.num_extra_inputs if isinstance(op, Operation) else 0
            self.links.append(Link(key, op, begin, self.num_extra_inputs))

        # By the index of its first link: each MLP, and what keeps it from ever being fused.
        self._mlps: dict[int, tuple[Sequence[Link], str | None]] = {}
        for index in range(len(self.links) - 2):
            window = self.links[index : index + 3]
            if all(isinstance(link.op, kind) for link, kind in zip(window, _PATTERN, strict=True)):
                _require_matching_widths(*window)
                self._mlps[index] = window, _lasting_obstacle(window)

    def plan(
        self, extra_inputs: Sequence[Any], keywords: Keywords, autocast: bool
    ) -> Iterator[Step]:
        """Each step in its turn. A weight is fetched once, as a parametrization may have state."""
        if len(extra_inputs) != self.num_extra_inputs:
            each = ", ".join(f"{link.end - link.begin} for op {link.key}" for link in self.links)
            raise ValueError(
                f"extra inputs: expected {self.num_extra_inputs} ({each}), got {len(extra_inputs)}"
            )
        index, reason, reason_ends = 0, _ALONE, 0
        while index < len(self.links):
            if index in self._mlps:
                window, obstacle = self._mlps[index]
                obstacle = obstacle or _obstacle_now(window, extra_inputs, keywords)
                if obstacle is None:
                    first, _, second = window
                    w1, w2 = first.op._weights(), second.op._weights()
                    if autocast or w1[0].dtype == w2[0].dtype:
                        yield window, (w1, w2)
                        index += 3
                        continue
                    obstacle = f"ops {first.key} and {second.key} have weights of different dtypes"
                reason, reason_ends = obstacle, index + 3
            yield [self.links[index]], reason if index < reason_ends else _ALONE
            index += 1


def _require_matching_widths(fc1: Link, activation: Link, fc2: Link) -> None:
    inputs = activation.op.activation.inputs
    if fc1.op.out_features != inputs * fc2.op.in_features:
        raise ValueError(
            f"ops {fc1.key} and {fc2.key}: expected out_features of the first to be {inputs} x "
            f"in_features of the second around {type(activation.op).__name__}, "
            f"got {fc1.op.out_features} and {fc2.op.in_features}"
        )


def _lasting_obstacle(window: Sequence[Link]) -> str | None:
    for link, kind in zip(window, _PATTERN, strict=True):
        if type(link.op).forward is not kind.forward:
            return f"op {link.key} has a forward() of its own, which fusion would skip"
    first, _, second = window
    fc1, fc2 = first.op, second.op
    if fc1.num_groups != fc2.num_groups:
        return f"ops {first.key} and {second.key} have {fc1.num_groups} and {fc2.num_groups} groups"
    if fc1.in_features != fc2.out_features:
        return f"the MLP takes {fc1.in_features} features but gives {fc2.out_features}"
    if fc1.scale_bias:
        return f"op {first.key} has scale_bias, which only the second linear can have when fused"
    return None


def _obstacle_now(
    window: Sequence[Link], extra_inputs: Sequence[Any], keywords: Keywords
) -> str | None:
    for key, op, _, _ in window:
        hooks = op._has_pre_hooks_to_call() or op._forward_hooks
        if hooks or op._backward_pre_hooks or op._backward_hooks or "forward" in op.__dict__:
            return f"op {key} has hooks, which fusion would skip"
    first, _, second = window
    if keywords:
        for link, inner in ((first, "output"), (second, "grad_input")):
            if keywords.get(link.key, {}).get(inner) is not None:
                return f"op {link.key} is given {inner}, which fusion never stores"
    if not _are_the_same(extra_inputs[first.begin], extra_inputs[second.begin]):
        return f"ops {first.key} and {second.key} are not given the same split_sizes tensor"
    return None


def _are_the_same(counts: Any, others: Any) -> bool:
    """Without reading a tensor, which could synchronise."""
    if counts is others:
        return True
    if isinstance(counts, Tensor) and isinstance(others, Tensor):
        comparable = not torch.compiler.is_dynamo_compiling() and counts.device == others.device
        return comparable and not counts.is_meta and counts.is_set_to(others)
    return isinstance(counts, list) and isinstance(others, list) and counts == others


def run_fused(
    window: Sequence[Link],
    weights: Sequence[Weights],
    input: Tensor,
    extra_inputs: Sequence[Any],
    keywords: Keywords,
    autocast_dtype: torch.dtype | None,
) -> Tensor:
    (key1, fc1, begin, _), (_, activation, _, _), (key2, fc2, _, end) = window
    split_sizes, probs, _, *scales = extra_inputs[begin:end]
    fc1._check_input(input)
    given1, given2 = keywords.get(key1, {}), keywords.get(key2, {})
    dtype, w1, manager1, b1 = fc1._operands(
        weights[0], given1.get("quantized_weight"), input, autocast_dtype
    )
    _, w2, manager2, b2 = fc2._operands(
        weights[1], given2.get("quantized_weight"), input, autocast_dtype
    )
    counts, probs = fc1._counts(split_sizes, input), _inputs.per_row("scales", probs, input)
    bias_scale = fc2._bias_scale(scales[0], input) if scales else None
    if bias_scale is probs and probs is not None and torch.compiler.is_dynamo_compiling():
        bias_scale = probs.view_as(probs)  # an autograd function is traced on distinct tensors only

    output, grad_input = given2.get("output"), given1.get("grad_input")
    x, options = _options.make(
        input, fc1._rows(input, dtype), fc2.out_features, manager1, manager2, output, grad_input
    )
    keep_x = _autograd.any_trained(w1[-1])
    keep_z = keep_x or _autograd.any_trained(x, probs, b1, w2[-1])
    settings = recipes.number(recipes.resolve()), *activation.activation._settings()
    inputs: Any = keep_x, keep_z, x, counts, probs, b1, b2, bias_scale, w1, [], w2, *settings
    y, *_ = _options.run(_autograd.mlp, options, *inputs)
    return _inputs.unflatten(y, input)
