"""A rank's share of a layer's experts, and how the rest of PyTorch gets to know that it is one.

PyTorch takes a plain tensor to be the same on all ranks. It would save one rank's experts for all,
and DDP and FSDP would average different experts. So a state dict shows them as a DTensor, and such
wrappers are refused.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.nn.parallel import DistributedDataParallel

from moefuse.distributed._peers import Group, Peers


class ExpertShare(Peers):
    def __init__(self, group: Group, num_experts: int) -> None:
        super().__init__("expert_group", group)
        self.mesh = group if isinstance(group, DeviceMesh) else None
        self.ranks: list[int] = dist.get_process_group_ranks(self.group)
        self.experts, left_over = divmod(num_experts, self.size)
        if left_over:
            raise ValueError(
                f"num_experts: expected a multiple of the {self.size} ranks of expert_group, "
                f"got {num_experts}"
            )

    def as_parameter(self, own: Tensor) -> Tensor:
        return own if self.mesh is None else DTensor.from_local(own, self.mesh, [Shard(0)])

    def as_whole(self, weight: Tensor) -> Tensor:
        """[E, ...], of a parameter that FSDP may have sharded further. It shares its memory."""
        if self.mesh is not None or self.size == 1:
            return weight
        groups, ranks, placements = [self.group], torch.tensor(self.ranks, device="cpu"), [Shard(0)]
        shape = torch.Size([self.size * self.experts, *weight.shape[1:]])
        if isinstance(weight, DTensor):
            inner = weight.device_mesh  # each expert rank has one like it, as in any grid
            ranks = ranks.view(-1, *[1] * inner.ndim) + (inner.mesh - dist.get_rank())
            groups += inner.get_all_groups()
            placements += weight.placements  # type: ignore[arg-type]
            weight = weight.to_local()
        mesh = DeviceMesh.from_group(
            groups if len(groups) > 1 else self.group,
            "cpu" if weight.is_meta else weight.device.type,
            ranks.tolist(),
            mesh_dim_names=("experts", *(f"fsdp{index}" for index in range(1, len(groups)))),
        )
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(weight, mesh, placements, shape=shape, stride=stride)

    def from_whole(self, loaded: Any, weight: Tensor) -> Any:
        """What to load into a parameter, from all experts or from what as_whole() gives. Anything
        else stays as it is, for PyTorch to load or to report."""
        whole = self.as_whole(weight.detach())
        if not isinstance(whole, DTensor) or getattr(loaded, "shape", None) != whole.shape:
            return loaded
        if not isinstance(loaded, DTensor):
            own = loaded[own_region(whole)].clone()
        elif own_region(loaded) == own_region(whole):
            own = loaded.to_local()
        else:
            return loaded
        if not isinstance(weight, DTensor):
            return own
        layout: Any = {"shape": weight.shape, "stride": weight.stride()}
        return DTensor.from_local(own, weight.device_mesh, weight.placements, **layout)

    def _includes_other_experts(self, ranks: list[int]) -> bool:
        return len(set(self.ranks).intersection(ranks)) > 1

    def check_sharding(self, name: str, weight: object) -> None:
        """For a parameter that FSDP sets. It checks those of a mesh itself."""
        if self.mesh is not None or not isinstance(weight, DTensor):
            return
        if self._includes_other_experts(ranks := weight.device_mesh.mesh.flatten().tolist()):
            raise ValueError(
                f"{name}: expected to be sharded over ranks with the same experts, got ranks "
                f"{ranks} with an expert_group of {self.ranks}; shard this layer first, over its "
                "replicas, or name its experts in ignored_params"
            )

    def check_ddp(self, weight: Tensor) -> None:
        """For a call within DDP."""
        ddp = DistributedDataParallel._get_active_ddp_module()
        if ddp is None or getattr(weight, "_ddp_ignored", False):
            return
        if self._includes_other_experts(dist.get_process_group_ranks(ddp.process_group)) and any(
            parameter is weight for parameter in ddp._module_parameters
        ):
            raise ValueError(
                "DistributedDataParallel has overwritten this rank's experts with another's: call "
                "moefuse.distributed.exclude_experts_from_ddp(model) before wrapping the model"
            )


def own_region(whole: DTensor) -> tuple[slice, ...]:
    """Which part of it this rank has."""
    sizes, offsets = compute_local_shape_and_global_offset(
        whole.shape, whole.device_mesh, whole.placements
    )
    return tuple(slice(offset, offset + size) for size, offset in zip(sizes, offsets, strict=True))


def exclude_experts_from_ddp(model: nn.Module) -> list[nn.Parameter]:
    """Has a DistributedDataParallel that is yet to wrap `model` leave alone the experts of each
    `MoE` with an expert_group. Returns them, as their gradients are then the caller's to scale."""
    own = {
        f"{prefix}.{name}".lstrip("."): getattr(module, name)
        for prefix, module in model.named_modules(remove_duplicate=False)
        if isinstance(getattr(module, "_share", None), ExpertShare)
        for name in ("w1", "w2", "dropped_slots")
    }
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", []), *own]
    ignored += [f".{name}" for name in own if "." not in name]  # as its reducer names those
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    return list(dict.fromkeys(t for t in own.values() if isinstance(t, nn.Parameter)))
