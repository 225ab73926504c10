"""The collective that begins every call: each rank tells all others its terms and its loads.

Its size depends on the number of ranks alone. So it completes whatever else they disagree on, and
they can all fail with a message, where the collectives after it would hang or mix up rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moefuse.distributed._peers import Peers

PARCELS_WANTED, SLOTS_SENT, SLOTS_DROPPED = LOADS = range(3)  # see moefuse_exchange_plan

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Terms(NamedTuple):
    """What decides which collectives follow, in either pass, and what their bytes mean."""

    refused: bool = False
    hidden_size: int = 0
    expert_size: int = 0
    num_experts: int = 0
    top_k: int = 0
    dtype: int = 0  # an index into DTYPES
    capacity: int = 0
    slot_capacity: int = 0
    x_requires_grad: bool = False
    probs_requires_grad: bool = False
    y_requires_grad: bool = False


_agreed: dict[tuple[Terms, torch.device], Tensor] = {}
"""Terms that have passed on the host before, as they lie on the device."""


class RollCall:
    """Making it queues the collective."""

    def __init__(self, peers: Peers, terms: Terms, loads: Tensor) -> None:
        self._peers, self._terms, self._key = peers, terms, (terms, loads.device)
        is_known = self._key in _agreed
        self._waits = not (is_known and terms.capacity and loads.is_cuda)
        if self._waits and loads.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError(
                "capacity: expected one in a CUDA graph, and the same call once before the "
                "capture, as otherwise the host waits for the device"
            )
        self._own_terms = _agreed[self._key] if is_known else loads.new_tensor(terms)
        table = peers.gather(torch.cat([self._own_terms, loads]))
        self._all_terms = table[:, : len(terms)]
        self._all_agree = (self._all_terms == self._own_terms).all()
        # [sender, load, receiver]
        self._loads = table[:, len(terms) :].view(peers.size, len(LOADS), peers.size)

    def read_sizes(self) -> tuple[list[int], list[int], int]:
        """The parcels to each rank and from each, and the slots in those. Requires agreement."""
        rank, ranks, parcels = self._peers.rank, self._peers.size, self._loads[:, PARCELS_WANTED]
        totals = self._loads[:, SLOTS_SENT, rank].sum(dtype=torch.int32), self._all_agree.int()
        summary = torch.cat([parcels[rank], parcels[:, rank], *(t[None] for t in totals)])
        *sizes, slots, all_agree = summary.tolist()
        self._conclude(all_agree)
        return sizes[:ranks], sizes[ranks:], slots

    def require_agreement(self) -> None:
        if self._waits:
            self._conclude(bool(self._all_agree))
        else:  # ahead of the next collective in the stream
            torch._assert_async(
                self._all_agree,
                "moefuse: another rank of the expert group refused its input or changed its shapes",
            )

    def dropped_slots(self) -> Tensor:
        by_senders = self._loads[:, SLOTS_DROPPED].sum()
        if not self._terms.slot_capacity:
            return by_senders
        excess = self._loads[:, SLOTS_SENT].sum(0) - self._terms.slot_capacity
        return by_senders + excess.clamp_min(0).sum()

    def _conclude(self, all_agree: bool) -> None:
        if not all_agree:
            raise ValueError(_first_difference(self._all_terms.T.tolist()))
        _agreed[self._key] = self._own_terms


@torch.compiler.disable(reason="moefuse exchanges tokens in eager mode only")  # type: ignore[untyped-decorator]
def refuse(peers: Peers, device: torch.device) -> None:
    """For a rank that is about to raise, in place of a RollCall."""
    row = [*Terms(refused=True), *[0] * (len(LOADS) * peers.size)]
    peers.gather(torch.tensor(row, dtype=torch.int32, device=device))


def _first_difference(terms: list[list[int]]) -> str:
    """`terms` is [term, rank]."""
    name, values = next(t for t in zip(Terms._fields, terms, strict=True) if len(set(t[1])) > 1)
    if name == "refused":
        return f"rank {values.index(True)} of the expert group refused its input: see its error"
    rank = next(rank for rank, value in enumerate(values) if value != values[0])
    return (
        f"{name.replace('_requires', '.requires')}: expected the same on all ranks of the expert "
        f"group, got {_shown(name, values[0])} on rank 0 and {_shown(name, values[rank])} on "
        f"rank {rank}"
    )


def _shown(name: str, value: int) -> object:
    if name == "dtype":
        return DTYPES[value]
    return bool(value) if name.endswith("requires_grad") else value or None
