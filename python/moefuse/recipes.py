"""Recipes, as values: in what a layer's GEMMs multiply. Without one they use the compute type."""

import math
import threading
from collections import deque
from dataclasses import dataclass

import torch
from torch.compiler import is_dynamo_compiling

from moefuse import _library

_NUMBERS = {tuple(fields): index for index, fields in enumerate(_library.RECIPES)}


@dataclass(frozen=True)
class FP8Block:
    """All six GEMMs in E4M3. A scale covers 1 x 128 activations or gradients, or 128 x 128 weights.

    Args:
        power_of_two: whether scales are powers of two, or else any FP32 value.
    """

    power_of_two: bool = True


@dataclass(frozen=True)
class MXFP8:
    """All six GEMMs on E4M3 values, with a power of two as the scale of each 32 along the sum."""


@dataclass(frozen=True)
class NVFP4:
    """All six GEMMs on E2M1 values. An E4M3 scale covers 1 x 16 activations or gradients, or
    16 x 16 weights, and an FP32 scale each expert's.

    Args:
        hadamard: whether the operands of weight gradients are transformed, 16 rows at a time.
        stochastic_rounding: whether gradients are rounded at random, by PyTorch's generator.
    """

    hadamard: bool = True
    stochastic_rounding: bool = True


Recipe = FP8Block | MXFP8 | NVFP4


class _Default(threading.local):
    def __init__(self) -> None:
        self.recipe: Recipe | None = None
        self.is_set = False
        self.is_set_in_backward = False


_default = _Default()


@dataclass
class _Span:
    """The sequence numbers of the autograd nodes made within one `with`."""

    recipe: Recipe | None
    is_outermost: bool
    begin: int
    end: float = math.inf


# Activation checkpointing reruns layers in the backward pass: on another thread, or after their
# `with` has ended. The node that has them rerun tells which one that was.
_spans: deque[_Span] = deque(maxlen=1 << 16)


class autocast:
    """Within this context, on this thread, layers that are given no recipe take this one.

    None, or `enabled=False`, means none. The backward pass follows the forward pass's recipe
    wherever it is called.
    """

    def __init__(self, recipe: Recipe | None, *, enabled: bool = True) -> None:
        _check(recipe)
        self.recipe = recipe if enabled else None
        self._open: list[tuple[Recipe | None, bool, bool, _Span | None]] = []

    def __enter__(self) -> None:
        span, in_backward = None, False
        if not is_dynamo_compiling():
            in_backward = torch._C._current_autograd_node() is not None
            # A context within what is rerun is entered again, and must not reach layers beside it.
            if not in_backward and not _is_in_checkpoint():
                span = _Span(self.recipe, not _default.is_set, _next_node())
                _spans.append(span)
        self._open.append((_default.recipe, _default.is_set, _default.is_set_in_backward, span))
        _default.recipe, _default.is_set = self.recipe, True
        _default.is_set_in_backward = in_backward

    def __exit__(self, *_: object) -> None:
        _default.recipe, _default.is_set, _default.is_set_in_backward, span = self._open.pop()
        if span is not None:
            span.end = _next_node()


def _next_node() -> int:
    return torch._C._autograd._get_sequence_nr()


def _is_in_checkpoint() -> bool:
    """A reentrant one does not count, as it makes no nodes."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def _default_now() -> Recipe | None:
    node = torch._C._current_autograd_node()
    if node is None or _default.is_set_in_backward:
        return _default.recipe
    number = node._sequence_nr()
    for span in reversed(_spans):
        if span.begin <= number < span.end:
            return span.recipe
        if span.begin <= number and span.is_outermost:
            break
    return None


def _is_rerun_under_a_recipe() -> bool:
    return _default_now() is not None


# What torch.compiler.assume_constant_result does, without the second it takes to load the compiler.
_is_rerun_under_a_recipe._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _check(recipe: object) -> None:
    if recipe is not None and not isinstance(recipe, (FP8Block, MXFP8, NVFP4)):
        raise TypeError(f"recipe: expected FP8Block(), MXFP8(), NVFP4() or None, got {recipe!r}")


def resolve(recipe: Recipe | None = None) -> Recipe | None:
    """The recipe of a layer that was given this one."""
    if recipe is not None:
        _check(recipe)
        return recipe
    if not is_dynamo_compiling():
        return _default_now()
    if _default.is_set:
        return _default.recipe
    if _is_rerun_under_a_recipe():  # a graph break, as no guard could tell this call from others
        return torch.compiler.disable(_default_now)()  # type: ignore[no-any-return]
    return None


def number(recipe: Recipe | None) -> int:
    """How operators take a recipe: as an index into _library.RECIPES."""
    if recipe is None:
        return 0
    if isinstance(recipe, FP8Block):
        fields = _library.FP8_BLOCK, not recipe.power_of_two, False, False
    elif isinstance(recipe, MXFP8):
        fields = _library.MXFP8, False, False, False
    else:
        fields = _library.NVFP4, False, not recipe.hadamard, not recipe.stochastic_rounding
    return _NUMBERS[fields]
