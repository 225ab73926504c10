"""Experts for Megatron-Core's MoELayer. They need no Transformer Engine."""

from moefuse.megatron._experts import GroupedExperts
from moefuse.megatron._specs import replace_experts

__all__ = ["GroupedExperts", "replace_experts"]
