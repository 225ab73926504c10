"""torchtitan 0.4 and 0.5, where the experts are two grouped linears and an activation."""

from dataclasses import dataclass
from functools import wraps
from typing import Any, cast

import torch
import torch_remat
from torch import Tensor
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import (
    AllToAllTokenDispatcher,
    LocalTokenDispatcher,
)

from moefuse.activations import Activation, ClampedGeGLU, SwiGLU
from moefuse.recipes import Recipe
from moefuse.torchtitan._mlp import Mlp, local_bf16, stock_class


class FusedExperts(RoutedExperts):  # type: ignore[misc]
    """`RoutedExperts`, with the same children. It reads `w13` and `w2`, and never calls them."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):  # type: ignore[misc]
        recipe: Recipe | None = None

        def __post_init__(self) -> None:
            RoutedExperts.Config.__post_init__(self)
            for name in ("w13", "w2"):
                stock_class(name, getattr(self, name), ("GroupedLinear", "GptOssGroupedLinear"))
            _activation(self.activation_fn)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.recipe, self.activation = config.recipe, _activation(config.activation_fn)
        dispatcher = type(self.token_dispatcher)
        self.only_sorts = dispatcher in (LocalTokenDispatcher, AllToAllTokenDispatcher)

    # Sharding configs refer to the arguments by name, and the releases name them differently.
    @wraps(RoutedExperts.forward, assigned=())
    def forward(
        self,
        x: Tensor,
        scores: Tensor,
        expert_ids: Tensor,
        routing: Tensor,
        /,
        *,
        padding_mask_T: Tensor | None = None,  # as in torchtitan, padding is computed like the rest
    ) -> Tensor:
        mlp, dispatcher, postprocess = self._mlp(), self.token_dispatcher, self.output_postprocess
        if self.only_sorts and mlp.w2.shape[0] == dispatcher.num_experts and postprocess is None:
            y = self._in_region(mlp.on_tokens, x, expert_ids, scores)
            torch_remat.recompute_needs_tensor(y)  # callers expect the result of a plain operator
            return y

        rows, counts, metadata = dispatcher.dispatch(x, scores, expert_ids, routing)
        # From 0.5 on, DeepEP and HybridEP leave the scores to the experts.
        row_scores = getattr(metadata, "scores_R", None)
        with maybe_set_sparse_mesh():
            if postprocess is None:
                y = self._in_region(mlp.on_rows, rows, counts, row_scores)
            else:
                y = self._in_region(mlp.on_rows, rows, counts)
                y = self._postprocessed(y, counts, row_scores)
        combined: Tensor = dispatcher.combine(y, metadata, x)
        return combined

    def _mlp(self) -> Mlp:
        b1, b2 = getattr(self.w13, "bias", None), getattr(self.w2, "bias", None)
        return Mlp(
            local_bf16(self.w13.weight).flatten(1, 2),  # [E, 2, F, H], gate first
            local_bf16(self.w2.weight),
            None if b1 is None else local_bf16(b1).flatten(1),
            None if b2 is None else local_bf16(b2),
            self.activation,
            self.recipe,
        )

    def _in_region(self, layer: Any, *inputs: Tensor | None) -> Tensor:
        """What the fused layer keeps for backward is the output of w13, so it takes that region's
        name, and each checkpointing policy decides about the same memory as it did."""
        name = self.w13.remat_region_name("grouped_mm")
        recompute = self.w13.remat_should_recompute("grouped_mm")
        y: Tensor = torch_remat.region(layer, name, recompute=recompute)(*inputs)
        return y

    def _postprocessed(self, y: Tensor, counts: Tensor, scores: Tensor | None) -> Tensor:
        torch_remat.recompute_needs_tensor(y, counts)
        y = cast(Tensor, self.output_postprocess(y))
        torch_remat.recompute_needs_tensor(y)
        if not self.only_sorts:
            # A dispatcher with spare rows never writes their gradient, which must not reach the
            # parameters of the postprocess.
            is_live = torch.arange(y.shape[0], device=y.device) < counts.sum()
            y = y.where(is_live[:, None], 0)
        if scores is None:
            return y
        torch_remat.recompute_needs_tensor(scores)
        return (y * scores.float().view(-1, 1)).to(y.dtype)


def _activation(config: Any) -> Activation:
    known = "SwiGLU", "FusedSwiGLU", "LimitedSwiGLU", "ClampedSwiGLU"
    name = stock_class("activation_fn", config, known)
    gate = config.build()  # unlike the config's fields, its attributes kept their names
    if name == "LimitedSwiGLU":
        return ClampedGeGLU(limit=gate.limit, alpha=1.0, offset=0.0)
    if name == "ClampedSwiGLU":
        return ClampedGeGLU(limit=gate.limit, alpha=gate.alpha)
    return SwiGLU()
