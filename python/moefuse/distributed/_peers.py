"""A group of ranks, and all the collectives that moefuse uses."""

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

Group = dist.ProcessGroup | DeviceMesh


class Peers:
    def __init__(self, name: str, group: Group) -> None:
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise ValueError(f"{name}: expected a mesh of one dimension, got {group.ndim}")
            group = group.get_group()
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"{name}: expected a ProcessGroup or a DeviceMesh that has this rank, got {group!r}"
            )
        self.group, self.size, self.rank = group, group.size(), group.rank()

    def __deepcopy__(self, _memo: object) -> "Peers":
        return self  # copies of a module share its group

    def gather(self, own: Tensor) -> Tensor:
        """From [N] to [ranks, N]."""
        table = own.new_empty(self.size * len(own))
        dist.all_gather_into_tensor(table, own, self.group)
        return table.view(self.size, -1)

    def add_up(self, own: Tensor) -> None:
        dist.all_reduce(own, group=self.group)

    def swap(
        self, target: Tensor, source: Tensor, from_each: list[int], to_each: list[int]
    ) -> None:
        dist.all_to_all_single(target, source, from_each, to_each, self.group)
