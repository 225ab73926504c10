"""What a Sequential would run, as the library itself answers for its build and the device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from moefuse import _bridge, _passes, recipes
from moefuse.devices import describe_device
from moefuse.ops._activations import ScaledActivation
from moefuse.ops._fusion import Step
from moefuse.ops._linear import GroupedLinear
from moefuse.recipes import Recipe


@dataclass(frozen=True)
class Stage:
    """Modules that run as one call."""

    keys: tuple[str, ...]
    fused: bool
    kernels: str | None
    """As in DeviceReport. None if moefuse would refuse the call, or the module is not its own."""
    reason: str
    recipe: Recipe | None = None

    def __str__(self) -> str:
        state = "fused" if self.fused else "not fused"
        if self.recipe is not None:
            state += f", {self.recipe}"
        return f"{', '.join(self.keys)}: {state}, kernels {self.kernels or 'none'}: {self.reason}"


@dataclass(frozen=True)
class FusionReport:
    stages: tuple[Stage, ...]

    @property
    def fused(self) -> bool:
        """Whether every module runs as part of a fused MLP."""
        return bool(self.stages) and all(stage.fused for stage in self.stages)

    def __str__(self) -> str:
        return "\n".join(map(str, self.stages))


def make_report(
    steps: Iterable[Step],
    device: torch.device,
    dtype: torch.dtype,
    autocast_dtype: torch.dtype | None,
    recipe: Recipe | None,
) -> FusionReport:
    """`dtype` is the input's."""
    machine = describe_device(device)
    stages = []
    for links, weights_or_reason in steps:
        why_not_fused = weights_or_reason if isinstance(weights_or_reason, str) else None
        keys, ops = tuple(link.key for link in links), [link.op for link in links]
        if not isinstance(ops[0], GroupedLinear | ScaledActivation):
            stages.append(Stage(keys, False, None, f"{type(ops[0]).__name__} is no moefuse op"))
            continue
        if isinstance(ops[0], GroupedLinear):
            dtype = ops[0]._weights()[0].dtype
        dtype = autocast_dtype or dtype
        its_recipe = recipe if isinstance(ops[0], GroupedLinear) else None
        if machine.kernels is None:
            stages.append(Stage(keys, False, None, machine.reason, its_recipe))
            continue
        try:
            unfused_steps = _ask_library(ops, device, dtype, recipes.number(its_recipe))
        except (TypeError, ValueError) as refusal:
            stages.append(Stage(keys, False, None, str(refusal), its_recipe))
        else:
            reason = why_not_fused or unfused_steps or machine.reason
            stages.append(Stage(keys, why_not_fused is None, machine.kernels, reason, its_recipe))
    return FusionReport(tuple(stages))


def _ask_library(ops: Sequence[Any], device: torch.device, dtype: torch.dtype, recipe: int) -> str:
    """Puts a stage to the library's own check, on an empty batch, and returns what of its recipe
    would not be fused."""

    def tensor(*shape: int) -> bytes:
        return _bridge.imagined(shape, dtype, _bridge.device_number(device))

    def weights(op: GroupedLinear) -> bytes:
        return tensor(op.num_groups, op.out_features, op.in_features)

    first = ops[0]
    if isinstance(first, ScaledActivation):
        settings = first.activation._settings()
        width = 8 * max(1, settings[1])  # not known before a call; this suits the interleave
        _passes.activation_layer(tensor(0, 2 * width), None, width, *settings)
        return ""
    x = tensor(0, first.in_features)
    counts = torch.zeros(first.num_groups, dtype=torch.int64, device="cpu")
    if len(ops) == 1:
        _passes.linear_layer(x, counts, None, None, weights(first), recipe)
        return ""
    settings = ops[1].activation._settings()
    layer = _passes.mlp_layer(
        x, counts, *[None] * 4, weights(first), [], weights(ops[2]), recipe, *settings
    )
    return _passes.mlp_unfused_steps(layer)
