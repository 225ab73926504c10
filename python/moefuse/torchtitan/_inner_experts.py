"""torchtitan 0.3, where one child, `inner_experts`, holds all weights, with gate and up apart."""

from dataclasses import dataclass

from torch import Tensor
from torch.distributed.tensor import DTensor
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.token_dispatcher import AllToAllTokenDispatcher, LocalTokenDispatcher

from moefuse.activations import ClampedGeGLU, SwiGLU
from moefuse.functional import GateUp
from moefuse.recipes import Recipe
from moefuse.torchtitan._mlp import Mlp, local_bf16, stock_class


class FusedExperts(RoutedExperts):  # type: ignore[misc]
    """`RoutedExperts`, with the same children. It reads their parameters and never calls them."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):  # type: ignore[misc]
        recipe: Recipe | None = None

        def __post_init__(self) -> None:
            known = "GroupedExperts", "GptOssGroupedExperts"
            stock_class("inner_experts", self.inner_experts, known)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.recipe = config.recipe
        self.is_gpt_oss = hasattr(self.inner_experts, "swiglu_limit")
        dispatcher = type(self.token_dispatcher)
        self.only_sorts = dispatcher in (LocalTokenDispatcher, AllToAllTokenDispatcher)

    # Sharding configs refer to the arguments by these names.
    def forward(
        self,
        x_BLD: Tensor,
        topk_scores_BLK: Tensor,
        topk_expert_ids_BLK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
    ) -> Tensor:
        mlp, dispatcher = self._mlp(), self.token_dispatcher
        if self.only_sorts and mlp.w2.shape[0] == dispatcher.num_experts:
            return mlp.on_tokens(x_BLD, topk_expert_ids_BLK, topk_scores_BLK)

        x, scores, ids = (t.flatten(0, 1) for t in (x_BLD, topk_scores_BLK, topk_expert_ids_BLK))
        rows, counts, metadata = dispatcher.dispatch(x, scores, ids, num_local_tokens_per_expert_E)
        with maybe_set_sparse_mesh():
            y = mlp.on_rows(rows, counts)
        combined: Tensor = dispatcher.combine(y, metadata, x)
        return combined.view(x_BLD.shape)

    def _mlp(self) -> Mlp:
        experts = self.inner_experts
        if not self.is_gpt_oss:
            w1 = GateUp(local_bf16(experts.w1_EFD), local_bf16(experts.w3_EFD))
            return Mlp(w1, local_bf16(experts.w2_EDF), None, None, SwiGLU(), self.recipe)
        return Mlp(
            local_bf16(experts.mlp1_weight_EGD),
            local_bf16(experts.mlp2_weight_EDF),
            local_bf16(experts.mlp1_bias_EG),
            _share_of_bias(experts.mlp2_bias_ED),
            ClampedGeGLU(limit=experts.swiglu_limit, interleave=1),
            self.recipe,
        )


def _share_of_bias(bias: Tensor) -> Tensor:
    """Tensor parallelism sums the ranks' outputs, so each adds its share of the second bias. Its
    gradient is taken as replicated and never summed, so that stays whole."""
    local = local_bf16(bias)
    if not isinstance(bias, DTensor) or "tp" not in (axes := bias.device_mesh.mesh_dim_names or ()):
        return local
    value = local.detach()
    return value / bias.device_mesh.size(axes.index("tp")) + (local - value)
