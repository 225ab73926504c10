"""An override for torchtitan: name `moefuse.torchtitan.fused_experts` in `override.imports`."""

from typing import Any

import torchtitan

from moefuse import recipes
from moefuse.recipes import MXFP8, NVFP4, FP8Block, Recipe

_RELEASE = torchtitan.__version__.split(".")[:2]
if _RELEASE == ["0", "3"]:
    from moefuse.torchtitan import _inner_experts as _interface
elif _RELEASE in (["0", "4"], ["0", "5"]):
    from moefuse.torchtitan import _grouped_linears as _interface  # type: ignore[no-redef]
else:
    raise ImportError(f"torchtitan: expected version 0.3, 0.4 or 0.5, got {torchtitan.__version__}")

# Only now, as other releases have none of these.
from torchtitan.config.override import derive, override  # noqa: E402
from torchtitan.models.common.moe import RoutedExperts  # noqa: E402

from moefuse.torchtitan._mlp import stock_class  # noqa: E402

__all__ = ["FusedExperts", "fused_experts"]

FusedExperts = _interface.FusedExperts

_RECIPES: dict[str, Recipe] = {"fp8": FP8Block(), "mxfp8": MXFP8(), "nvfp4": NVFP4()}


# torchtitan knows an override by the module that defines it, so this one cannot move.
@override(target=RoutedExperts.Config, description="moefuse")  # type: ignore[untyped-decorator]
def fused_experts(config: Any, *, recipe: Recipe | str | None = None) -> Any:
    """The `FusedExperts.Config` that computes what a `RoutedExperts.Config` does.

    Args:
        recipe: in what the experts' GEMMs multiply. A command line can give only its name.
    """
    # By the class that it builds, as LoRA gives each module that it freezes a config of a new type.
    if config._owner is not FusedExperts:
        stock_class("routed_experts", config, ["RoutedExperts"])
    if isinstance(recipe, str):
        if recipe not in _RECIPES:
            raise ValueError(f"recipe: expected one of {list(_RECIPES)}, got {recipe!r}")
        recipe = _RECIPES[recipe]
    if recipe is None:
        return derive(config, FusedExperts.Config)
    return derive(config, FusedExperts.Config, recipe=recipes.resolve(recipe))
