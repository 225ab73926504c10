"""What the experts refuse of a TransformerConfig, and which recipe it asks for."""

from typing import Any

from megatron.core.transformer.transformer_config import TransformerConfig

from moefuse.recipes import MXFP8, NVFP4, FP8Block, Recipe

# Options that Megatron's own experts act on and these do not, with the value that turns each off.
_UNSUPPORTED: dict[str, Any] = {
    "activation_func_fp8_input_store": False,
    "batch_invariant_mode": False,
    "expert_gtp_weight_remat_size": 1,
    "fp4_param": False,
    "fp8_param": False,
    "moe_combine_bwd_dtype": "bf16",
    "moe_dispatch_fwd_dtype": "bf16",
    "moe_megakernel_backend": None,
    "moe_paged_stash": False,
    "moe_single_grouped_bias": False,
    "moe_single_grouped_weight": False,
    "moe_training_matches_inference": False,
    "moe_virtual_expert_load_balance": False,
    "quant_recipe": None,
    "use_kitchen": False,
}
_UNSUPPORTED_UNDER_A_RECIPE: dict[str, Any] = {
    "first_last_layers_bf16": False,  # experts are not told which layer they are in
    "fp4_recipe_attrs": None,
    "fp8_recipe_attrs": None,
    "fp8_wgrad": True,
}
_OFFLOADED_BY_EXPERTS = ("expert_fc1", "moe_act", "fused_group_mlp")

_RECIPES: dict[str, dict[str, Recipe]] = {
    "fp8_recipe": {"blockwise": FP8Block(), "mxfp8": MXFP8()},
    "fp4_recipe": {"nvfp4": NVFP4()},
}


def refusal(option: str, expected: str, got: object) -> ValueError:
    return ValueError(f"{option}: expected {expected} for moefuse's experts, got {got!r}")


def _require(config: TransformerConfig, values: dict[str, Any], when: str = "") -> None:
    for option, expected in values.items():
        if (got := getattr(config, option, expected)) != expected:
            raise refusal(option, f"{expected!r}{when}", got)


def check(config: TransformerConfig, tp_size: int) -> None:
    _require(config, _UNSUPPORTED)
    if config.transformer_impl == "inference_optimized":
        raise refusal(
            "transformer_impl", "'local' or 'transformer_engine'", config.transformer_impl
        )
    offloaded = config.offload_modules if config.fine_grained_activation_offloading else []
    if any(module in _OFFLOADED_BY_EXPERTS for module in offloaded):
        raise refusal("offload_modules", f"none of {', '.join(_OFFLOADED_BY_EXPERTS)}", offloaded)
    if config.moe_apply_probs_on_input:
        _require(config, {"moe_router_topk": 1}, " with moe_apply_probs_on_input")
    if tp_size > 1:  # each rank would add FC2's bias to its share of the sum
        _require(config, {"add_bias_linear": False}, " with expert tensor parallelism")

    step = 32 if config.fp8 or config.fp4 else 8
    row_width = "hidden_size" if config.moe_latent_size is None else "moe_latent_size"
    for option, multiple in ((row_width, step), ("moe_ffn_hidden_size", step * tp_size)):
        if (width := getattr(config, option)) % multiple:
            raise refusal(option, f"a multiple of {multiple}", width)
    run, width = config.moe_mlp_glu_interleave_size, config.moe_ffn_hidden_size // tp_size
    if config.gated_linear_unit and run is not None and (run < 1 or width % run):
        raise refusal("moe_mlp_glu_interleave_size", f"a divisor of {width}", run)


def recipe_of(config: TransformerConfig) -> Recipe | None:
    if not (config.fp8 or config.fp4):
        return None
    _require(config, _UNSUPPORTED_UNDER_A_RECIPE, " with fp8 or fp4")
    if config.fp8:  # "hybrid" has gradients in E5M2
        _require(config, {"fp8": "e4m3"})
    option = "fp8_recipe" if config.fp8 else "fp4_recipe"
    recipes, name = _RECIPES[option], getattr(config, option)
    if name not in recipes:
        raise refusal(option, " or ".join(map(repr, recipes)), getattr(name, "value", name))
    return recipes[name]
