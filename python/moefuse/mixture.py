"""A whole mixture-of-experts layer: a router, and the experts behind it."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from moefuse import _inputs
from moefuse.activations import Activation, SwiGLU, check_activation
from moefuse.functional import moe
from moefuse.recipes import Recipe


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

    Attributes:
        router: an `nn.Linear` without bias, whose weight is [E, H].
        w1: [E, 2F, H], or [E, F, H] without a gate.
        w2: [E, H, F].
    """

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

        def weights(outputs: int, inputs: int) -> nn.Parameter:
            return nn.Parameter(
                torch.empty(num_experts, outputs, inputs, device=device, dtype=dtype)
            )

        self.router = nn.Linear(hidden_size, num_experts, bias=False, device=device, dtype=dtype)
        self.w1 = weights(activation.inputs * expert_size, hidden_size)
        self.w2 = weights(hidden_size, expert_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each expert's matrices as `nn.Linear` draws its own."""
        for weight in (self.w1, self.w2):
            bound = weight.shape[-1] ** -0.5
            nn.init.uniform_(weight, -bound, bound)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, return_router: bool = False
    ) -> Tensor | MoEOutput:
        """From [..., H] to [..., H], or with `return_router` to an `MoEOutput`.

        `mask` is [...], and false or 0 for padding. Such a token goes to no expert, gets zeros, and
        counts for nothing in the balance loss.
        """
        _inputs.check_x("x", x)
        if x.shape[-1] != self.w2.shape[1]:
            raise ValueError(f"x: expected shape [..., {self.w2.shape[1]}], got {list(x.shape)}")
        if mask is not None:
            mask = _checked_mask(mask, x)
            x = x.where(mask, 0)  # or a NaN in the padding would reach the router's gradient

        logits = self.router(x).float()
        # In logarithms, so that shares are right even where all of a token's sigmoids underflow.
        log_scores = logits.log_softmax(-1) if self.scoring == "softmax" else logsigmoid(logits)
        expert_ids = logits.topk(self.top_k).indices
        chosen = log_scores.gather(-1, expert_ids)
        probs = chosen.softmax(-1) if self.renormalize else chosen.exp()
        if mask is not None:
            expert_ids = expert_ids.where(mask, logits.shape[-1])

        y = moe(
            x, self.w1, self.w2, expert_ids, probs, activation=self.activation, recipe=self.recipe
        )
        if not return_router:
            return y
        shares = log_scores.softmax(-1)
        return MoEOutput(
            y, logits, _balance_loss(shares if mask is None else shares * mask, expert_ids)
        )

    def extra_repr(self) -> str:
        experts, hidden, width = self.w2.shape
        return (
            f"hidden_size={hidden}, expert_size={width}, num_experts={experts}, "
            f"top_k={self.top_k}, scoring={self.scoring!r}, renormalize={self.renormalize}"
        )


def _checked_mask(mask: Tensor, x: Tensor) -> Tensor:
    """[..., 1], of bools."""
    _inputs.check_tensor("mask", mask, x)
    if mask.shape != x.shape[:-1]:
        raise ValueError(f"mask: expected shape {list(x.shape[:-1])}, got {list(mask.shape)}")
    return mask.bool().unsqueeze(-1)


def _balance_loss(shares: Tensor, expert_ids: Tensor) -> Tensor:
    """Padding has shares of 0 and ids of E."""
    experts = shares.shape[-1]
    counts = _inputs.count_ids(expert_ids.flatten(), experts)
    slots = counts.sum().clamp_min(1)
    tokens = slots / expert_ids.shape[-1]
    return experts * (counts / slots * _inputs.flatten(shares).sum(0) / tokens).sum()
