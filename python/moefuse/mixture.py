"""A whole mixture-of-experts layer: a router, and the experts behind it."""

from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

import moefuse  # whose `distributed` is imported on first use
from moefuse import _inputs
from moefuse.activations import Activation, SwiGLU, check_activation
from moefuse.functional import moe
from moefuse.recipes import Recipe

if TYPE_CHECKING:
    from moefuse.distributed._peers import Group, Peers
    from moefuse.distributed._share import ExpertShare

_EXPERT_WEIGHTS = ("w1", "w2")


class MoEOutput(NamedTuple):
    y: Tensor
    router_logits: Tensor
    """[..., E], in FP32."""
    balance_loss: Tensor
    """E times the sum over experts of their share of the slots times their mean share of the
    scores. It is 1 where either is even, and at most E / top_k."""


class MoE(nn.Module):
    """Sends each token to the `top_k` experts with the highest scores, and weights them by those.

    Args:
        hidden_size, expert_size, num_experts: H, F and E.
        scoring: the function from the router's logits to scores.
        renormalize: whether a token's `top_k` scores are scaled to sum to 1.
        activation, recipe: as for `moefuse.moe`.
        expert_group: rank r of it holds the r-th slice of the experts, as plain tensors. With a
            DeviceMesh in its place they are DTensors.
        capacity, slot_capacity: with an expert_group, as for `moefuse.distributed.moe`.
        balance_group: the ranks whose tokens the balance loss is about. Its mean over them is then
            that of all their tokens as one batch. Absent, it is about this rank's.

    Attributes:
        router: an `nn.Linear` without bias, whose weight is [E, H].
        w1: [E, 2F, H], or [E, F, H] without a gate.
        w2: [E, H, F].
        dropped_slots: with an expert_group, how many slots of all its ranks found no room in the
            latest call. It stays at one address on the device.
    """

    dropped_slots: Tensor
    _share: "ExpertShare | None" = None
    _balance_peers: "Peers | None" = None

    def __init__(
        self,
        hidden_size: int,
        expert_size: int,
        num_experts: int,
        top_k: int,
        *,
        scoring: Literal["softmax", "sigmoid"] = "softmax",
        renormalize: bool = False,
        activation: Activation = SwiGLU(),  # noqa: B008  # frozen
        recipe: Recipe | None = None,
        expert_group: "Group | None" = None,
        capacity: int | None = None,
        slot_capacity: int | None = None,
        balance_group: "Group | None" = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("hidden_size", hidden_size), ("expert_size", expert_size)):
            if size < 1 or size % 8 != 0:
                raise ValueError(f"{name}: expected a positive multiple of 8, got {size}")
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k: expected 1 to num_experts = {num_experts}, got {top_k}")
        if scoring not in ("softmax", "sigmoid"):
            raise ValueError(f"scoring: expected 'softmax' or 'sigmoid', got {scoring!r}")
        check_activation(activation)
        self.top_k, self.scoring, self.renormalize = top_k, scoring, renormalize
        self.activation, self.recipe = activation, recipe
        self.capacity, self.slot_capacity = capacity, slot_capacity

        if expert_group is not None:
            moefuse.distributed._layer.check_capacities(capacity, slot_capacity)
            self._share = moefuse.distributed._share.ExpertShare(expert_group, num_experts)
        elif capacity is not None or slot_capacity is not None:
            raise ValueError("expert_group: expected one, as there is a capacity, got None")
        if balance_group is not None:
            self._balance_peers = moefuse.distributed._peers.Peers("balance_group", balance_group)

        def weights(outputs: int, inputs: int) -> nn.Parameter:
            experts = num_experts if self._share is None else self._share.experts
            own = torch.empty(experts, outputs, inputs, device=device, dtype=dtype)
            return nn.Parameter(own if self._share is None else self._share.as_parameter(own))

        self.router = nn.Linear(hidden_size, num_experts, bias=False, device=device, dtype=dtype)
        self.w1 = weights(activation.inputs * expert_size, hidden_size)
        self.w2 = weights(hidden_size, expert_size)
        if expert_group is not None:
            none = torch.zeros((), dtype=torch.int64, device=device)
            self.register_buffer("dropped_slots", none, persistent=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each expert's matrices as `nn.Linear` draws its own. Every rank draws all of them and
        keeps its part, so one seed gives one model however it is sharded."""
        for weight in (self.w1, self.w2):
            own: Any = weight if self._share is None else self._share.as_whole(weight)
            count, *sides = own.shape
            experts, rows, columns = slice(0, count), slice(None), slice(None)
            if _inputs.is_dtensor(own):
                experts, rows, columns = moefuse.distributed._share.own_region(own)
                own = own.to_local()
            matrix, bound = own.new_empty(sides), sides[-1] ** -0.5
            for expert in range(0 if own.is_meta else count):
                matrix.uniform_(-bound, bound)
                if experts.start <= expert < experts.stop:
                    own[expert - experts.start] = matrix[rows, columns]

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, return_router: bool = False
    ) -> Tensor | MoEOutput:
        """From [..., H] to [..., H], or with `return_router` to an `MoEOutput`.

        `mask` is [...], and false or 0 for padding. Such a token goes to no expert, gets zeros, and
        counts for nothing in the balance loss.
        """
        try:
            x, mask = self._checked(x, mask)
            logits = self.router(x).float()
        except _inputs.REFUSALS:
            if self._share is not None:  # or the other ranks would wait for this one
                moefuse.distributed._roll_call.refuse(self._share, self.w2.device)
            raise

        # In logarithms, so that shares are right even where all of a token's sigmoids underflow.
        log_scores = logits.log_softmax(-1) if self.scoring == "softmax" else logsigmoid(logits)
        expert_ids = logits.topk(self.top_k).indices
        chosen = log_scores.gather(-1, expert_ids)
        probs = chosen.softmax(-1) if self.renormalize else chosen.exp()
        if mask is not None:
            expert_ids = expert_ids.where(mask, logits.shape[-1])

        y = self._experts(x, expert_ids, probs)
        if not return_router:
            return y
        shares = log_scores.softmax(-1)
        shares = shares if mask is None else shares * mask
        return MoEOutput(y, logits, _balance_loss(shares, expert_ids, self._balance_peers))

    def _checked(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        _inputs.check_x("x", x)
        if x.shape[-1] != self.w2.shape[1]:
            raise ValueError(f"x: expected shape [..., {self.w2.shape[1]}], got {list(x.shape)}")
        if self._share is not None:
            self._share.check_ddp(self.w2)
        elif _inputs.is_dtensor(self.w2) and self.w2.to_local().shape != self.w2.shape:  # type: ignore[attr-defined]
            raise ValueError("w2: expected all experts, as there is no expert_group, got a shard")
        if mask is None:
            return x, None
        mask = _checked_mask(mask, x)
        return x.where(mask, 0), mask  # or a NaN in the padding would reach the router's gradient

    def _experts(self, x: Tensor, expert_ids: Tensor, probs: Tensor) -> Tensor:
        tensors = x, self.w1, self.w2, expert_ids, probs
        options: dict[str, Any] = {"activation": self.activation, "recipe": self.recipe}
        if self._share is None:
            return moe(*tensors, **options)
        options.update(capacity=self.capacity, slot_capacity=self.slot_capacity)
        y, dropped_slots = moefuse.distributed.moe(*tensors, self._share, **options)
        self.dropped_slots.fill_(0 if dropped_slots is None else dropped_slots)
        return y  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        _, hidden, width = self.w2.shape
        return (
            f"hidden_size={hidden}, expert_size={width}, num_experts={self.router.out_features}, "
            f"top_k={self.top_k}, scoring={self.scoring!r}, renormalize={self.renormalize}"
        )

    # ---- With an expert_group: see distributed/_share.py ----

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _EXPERT_WEIGHTS and self._share is not None:
            self._share.check_sharding(name, value)
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in (prefix + name for name in _EXPERT_WEIGHTS):
            if self._share is not None and key in destination:
                destination[key] = self._share.as_whole(destination[key])

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **keywords: Any
    ) -> None:
        for name in _EXPERT_WEIGHTS:
            if self._share is not None and (key := prefix + name) in state_dict:
                state_dict[key] = self._share.from_whole(state_dict[key], getattr(self, name))
        super()._load_from_state_dict(state_dict, prefix, *arguments, **keywords)


def _checked_mask(mask: Tensor, x: Tensor) -> Tensor:
    """[..., 1], of bools."""
    _inputs.check_tensor("mask", mask, x)
    if mask.shape != x.shape[:-1]:
        raise ValueError(f"mask: expected shape {list(x.shape[:-1])}, got {list(mask.shape)}")
    return mask.bool().unsqueeze(-1)


def _balance_loss(shares: Tensor, expert_ids: Tensor, peers: "Peers | None") -> Tensor:
    """Padding has shares of 0 and ids of E."""
    experts, ranks = shares.shape[-1], 1
    counts = _inputs.count_ids(expert_ids.flatten(), experts)
    if peers is not None:
        peers.add_up(counts)
        ranks = peers.size
    slots = counts.sum().clamp_min(1)
    mean_tokens = slots / (expert_ids.shape[-1] * ranks)
    return experts * (counts / slots * _inputs.flatten(shares).sum(0) / mean_tokens).sum()
