"""Expert parallelism on torch.distributed: rank r of a group has the r-th slice of the experts."""

from moefuse.distributed._layer import ExchangeOutput, moe
from moefuse.distributed._share import exclude_experts_from_ddp

__all__ = ["ExchangeOutput", "exclude_experts_from_ddp", "moe"]
