"""Recipes, as values: in what a layer's GEMMs multiply. Without one they use the compute type."""

import threading
from collections import deque
from dataclasses import dataclass

import torch
from torch.compiler import is_dynamo_compiling


@dataclass(frozen=True)
class FP8Block:
    """All six GEMMs in E4M3. A scale covers 1 x 128 activations or gradients, or 128 x 128 weights.

    Args:
        power_of_two: whether scales are powers of two, or else any FP32 value.
    """

    power_of_two: bool = True


class _Default(threading.local):
    def __init__(self) -> None:
        self.recipe: FP8Block | None = None
        self.depth = 0


_default = _Default()

# Activation checkpointing reruns layers in the backward pass, long after their `with` has ended. So
# each one leaves behind the sequence numbers of the autograd nodes made in it, inner ones first.
_ended: deque[tuple[range, FP8Block | None]] = deque(maxlen=1 << 16)


class autocast:
    """Within this context, on this thread, layers that are given no recipe take this one.

    None, or `enabled=False`, means none. The backward pass follows the forward pass's recipe
    wherever it is called.
    """

    def __init__(self, recipe: FP8Block | None, *, enabled: bool = True) -> None:
        _check(recipe)
        self.recipe = recipe if enabled else None
        self._open: list[tuple[FP8Block | None, int | None]] = []

    def __enter__(self) -> None:
        may_be_rerun = not is_dynamo_compiling() and not _is_within_what_is_rerun()
        self._open.append((_default.recipe, _next_node() if may_be_rerun else None))
        _default.recipe = self.recipe
        _default.depth += 1

    def __exit__(self, *_: object) -> None:
        _default.recipe, first_node = self._open.pop()
        _default.depth -= 1
        if first_node is not None and (nodes := range(first_node, _next_node())):
            _ended.append((nodes, self.recipe))


def _next_node() -> int:
    return torch.autograd._get_sequence_nr()


def _is_within_what_is_rerun() -> bool:
    """Such a context is entered again, and must not reach the layers beside it."""
    if torch._C._current_autograd_node() is not None:
        return True
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def _of_running_node() -> FP8Block | None:
    """In a backward pass, the default under which its current node was made."""
    if not _ended or (node := torch._C._current_autograd_node()) is None:
        return None
    number, innermost = node._sequence_nr(), None
    for nodes, recipe in reversed(_ended):
        if nodes.stop <= number:
            break
        if number in nodes:
            innermost = recipe
    return innermost


def _is_rerun_under_a_recipe() -> bool:
    return _of_running_node() is not None


# What torch.compiler.assume_constant_result does, without the second it takes to load the compiler.
_is_rerun_under_a_recipe._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _check(recipe: object) -> None:
    if recipe is not None and not isinstance(recipe, FP8Block):
        raise TypeError(f"recipe: expected FP8Block() or None, got {recipe!r}")


def resolve(recipe: FP8Block | None = None) -> FP8Block | None:
    """The recipe of a layer that was given this one."""
    if recipe is not None:
        _check(recipe)
        return recipe
    if _default.depth > 0:
        return _default.recipe
    if not is_dynamo_compiling():
        return _of_running_node()
    if _is_rerun_under_a_recipe():  # a graph break, as no guard could tell this call from others
        return torch.compiler.disable(_of_running_node)()  # type: ignore[no-any-return]
    return None


def number(recipe: FP8Block | None) -> int:
    """How operators take a recipe: as an index into _library.RECIPES."""
    return 0 if recipe is None else 1 if recipe.power_of_two else 2
