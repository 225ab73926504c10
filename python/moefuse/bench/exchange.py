"""One rank's training step under expert parallelism, on one device."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import moefuse
from moefuse.bench import measure, peers, routed
from moefuse.bench.contenders import Contender, through_autograd
from moefuse.bench.routed_workload import RoutedShape, RoutedWorkload
from moefuse.distributed._peers import Group, Peers
from moefuse.distributed._roll_call import LOADS, Terms

# A projection takes the nominal rates of a DGX H100, for each GPU and direction.
_NODE_RANKS = 8
_NVLINK_BYTES_PER_SECOND = 450e9
_NETWORK_BYTES_PER_SECOND = 50e9

_COPIES = 4  # of the tokens in a step: x and y, and their gradients, each go through an all-to-all


class _Mirror(Peers):
    """Stands for ranks that each send this one what it sends them. So it gets as many parcels and
    slots as under even routing, and expert e is played by its own expert e % L."""

    def __init__(self, size: int) -> None:
        self.size, self.rank, self.bytes_sent = size, 0, 0

    def gather(self, own: Tensor) -> Tensor:
        table = own.repeat(self.size, 1)
        terms = len(Terms._fields)
        table[:, terms :: self.size] = own[terms:].view(len(LOADS), -1).T
        return table

    def swap(
        self, target: Tensor, source: Tensor, from_each: list[int], to_each: list[int]
    ) -> None:
        target.copy_(source)
        self.bytes_sent += source[to_each[0] :].nbytes


@dataclass(frozen=True)
class Projection:
    shape: RoutedShape
    ranks: int
    error: float
    megabytes_sent: float
    """By one rank to the others in a step."""
    measured_ms: float
    link_ms: float

    def __str__(self) -> str:
        return (
            f"{self.shape}, on each of {self.ranks} ranks (error against FP64: {self.error:.1e})\n"
            f"  measured, with a copy for each all-to-all {self.measured_ms:9.3f} ms\n"
            f"  {f'projected, for {self.megabytes_sent:.0f} MB on the links':42}"
            f"{self.link_ms:9.3f} ms\n"
            f"  {'projected step':42}{self.measured_ms + self.link_ms:9.3f} ms"
        )


def _exchanged(work: RoutedWorkload, group: Group | Peers, **options: int) -> Contender:
    arguments: dict[str, Any] = {**work.inputs, "expert_ids": work.expert_ids, **options}
    arguments |= {"group": group, "activation": work.activation, "recipe": work.recipe}
    return through_autograd(
        lambda: moefuse.distributed.moe(**arguments).y, list(work.inputs.values()), work.dy
    )


def _with_copies(work: RoutedWorkload) -> Contender:
    alone, target = routed.fused(work), torch.empty_like(work.dy)

    def step() -> Sequence[Any]:
        for _ in range(_COPIES):
            target.copy_(work.dy)
        return alone.step()

    return Contender(step)


@contextlib.contextmanager
def _group_of_one(device: torch.device) -> Iterator[dist.ProcessGroup]:
    backend = dist.Backend.default_device_backend_map[device.type]
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    try:
        yield dist.group.WORLD  # type: ignore[misc]
    finally:
        dist.destroy_process_group()


def compare_with_moe(
    work: RoutedWorkload, trials: int, steps: int, progress: measure.Progress
) -> peers.Result:
    """In a real group of one rank."""
    with _group_of_one(work.dy.device) as group:
        field = {
            "moefuse": _exchanged(work, group),
            "capacity": _exchanged(work, group, capacity=work.shape.tokens),
        }
        error = max(routed.checked_error(work, each.step()) for each in field.values())
        field |= {"moe+copies": _with_copies(work), "moe": routed.fused(work)}
        course = work.dy.device, trials, steps, progress
        timings = peers.time_field(field, work.shape.operations, *course)
    return peers.Result(work.shape, "exchanged on 1 rank", error, timings)


def project(
    work: RoutedWorkload, ranks: int, trials: int, steps: int, progress: measure.Progress
) -> Projection:
    """`work` has one rank's experts."""
    mirror, own_experts = _Mirror(ranks), work.shape.experts // ranks
    step = _exchanged(work, mirror).step
    played = replace(
        work,
        shape=replace(work.shape, experts=own_experts),
        expert_ids=work.expert_ids % own_experts,
    )
    error = routed.checked_error(played, step())
    sent, neighbours = mirror.bytes_sent, min(ranks, _NODE_RANKS) - 1
    to_each = sent / (ranks - 1)
    seconds = max(
        to_each * neighbours / _NVLINK_BYTES_PER_SECOND,
        to_each * (ranks - 1 - neighbours) / _NETWORK_BYTES_PER_SECOND,
    )
    (time,) = measure.median_times({ranks: step}, work.dy.device, trials, steps, progress).values()
    return Projection(work.shape, ranks, error, sent / 1e6, time, seconds * 1e3)
