"""What all ops share."""

from typing import Any

import torch
from torch import Tensor, nn


class Operation(nn.Module):
    num_extra_inputs = 1
    """How many of a Sequential's extra inputs this op consumes."""

    def _has_pre_hooks_to_call(self) -> bool:
        """Forward pre-hooks keep an op from being fused, unless its owner runs them."""
        return bool(self._forward_pre_hooks)

    def get_extra_state(self) -> Tensor:
        """Transformer Engine's checkpoints have this key for every op."""
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: object) -> None:
        """It holds at most a pickle of delayed-scaling state, for which moefuse has no use."""

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **keywords: Any
    ) -> None:
        state_dict.setdefault(f"{prefix}_extra_state", None)  # converters often drop it
        super()._load_from_state_dict(state_dict, prefix, *arguments, **keywords)
