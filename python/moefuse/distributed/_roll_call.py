"""The collective that begins every call: each rank tells all others its terms and its loads.

Its size depends on the number of ranks alone. So it completes whatever else they disagree on, and
they can all fail with a message, where the collectives after it would hang or mix up rows.
"""

from typing import NamedTuple

import numpy as np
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


def take(peers: Peers, terms: Terms, loads: Tensor) -> Tensor:
    """Everyone's loads, [sender, load, receiver]. Without a capacity they are on the host."""
    key = terms, loads.device
    is_new = key not in _agreed
    if (
        (is_new or not terms.capacity)
        and loads.is_cuda
        and torch.cuda.is_current_stream_capturing()
    ):
        raise ValueError(
            "capacity: expected one in a CUDA graph, and the same call once before the capture, "
            "as otherwise the host waits for the device"
        )
    own_terms = loads.new_tensor(terms) if is_new else _agreed[key]
    table = peers.gather(torch.cat([own_terms, loads]))
    if not terms.capacity:
        table = table.cpu()

    if is_new or table.is_cpu:
        _require_agreement(table[:, : len(terms)].numpy(force=True))
        _agreed[key] = own_terms
    else:  # ahead of the next collective in the stream
        torch._assert_async(
            (table[:, : len(terms)] == own_terms).all(),
            "moefuse: another rank of the expert group refused its input, or changed its shapes",
        )
    return table[:, len(terms) :].view(peers.size, len(LOADS), peers.size)


@torch.compiler.disable(reason="moefuse exchanges tokens in eager mode only")  # type: ignore[untyped-decorator]
def refuse(peers: Peers, device: torch.device) -> None:
    """For a rank that is about to raise, in place of take()."""
    row = [*Terms(refused=True), *[0] * (len(LOADS) * peers.size)]
    peers.gather(torch.tensor(row, dtype=torch.int32, device=device))


def _require_agreement(everyone: np.ndarray) -> None:
    """`everyone` is [ranks, terms]. Where several terms differ, the first is named."""
    differences = np.argwhere((everyone != everyone[0]).T)
    if len(differences) == 0:
        return
    term, rank = differences[0]
    if (name := Terms._fields[term]) == "refused":
        rank = everyone[:, term].argmax()
        raise ValueError(f"rank {rank} of the expert group refused its input: see its error")
    first, other = (_shown(name, int(everyone[each, term])) for each in (0, rank))
    raise ValueError(
        f"{name.replace('_requires', '.requires')}: expected the same on all ranks of the expert "
        f"group, got {first} on rank 0 and {other} on rank {rank}"
    )


def _shown(name: str, value: int) -> object:
    if name == "dtype":
        return DTYPES[value]
    return bool(value) if name.endswith("requires_grad") else value or None
