"""Tokens to the ranks that they need, as parcels, and back: see moefuse_exchange in moefuse.h.

Either way is the other's transpose, and so its backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moefuse import _bridge
from moefuse._layouts import VECTOR_ELEMENTS, readable
from moefuse._library import EXCHANGE_SETTINGS, library, pack
from moefuse.distributed._peers import Peers
from moefuse.distributed._roll_call import LOADS

Way = Callable[[Tensor], Tensor]


class Exchange:
    """One call's routes. T tokens have room for P parcels here, and R parcels arrive."""

    def __init__(self, peers: Peers, expert_ids: Tensor, experts: int, capacity: int) -> None:
        (self.tokens, self.top_k), ranks = expert_ids.shape, peers.size
        self.peers = peers
        self.room = ranks * capacity if capacity else self.tokens * min(self.top_k, ranks)
        self.sent = self.received = [capacity] * ranks  # parcels, by rank
        self._routes = expert_ids.new_empty(2 * expert_ids.numel(), dtype=torch.int32)
        self._settings = EXCHANGE_SETTINGS.pack(self.top_k, experts, ranks, capacity)

    def _job(self, x: Tensor | bytes, probs: Tensor | None = None) -> bytes:
        return pack(x, probs, self._routes, self._settings)

    def plan(self, x: Tensor, expert_ids: Tensor, probs: Tensor | None) -> tuple[Tensor, Tensor]:
        """The parcels' slots, [P, K, 2], and this rank's loads."""
        job = self._job(x, probs)
        size = _bridge.workspace_bytes(library.moefuse_exchange_workspace, job)
        slots = self._routes.new_empty(self.room * self.top_k * 2)
        loads = self._routes.new_empty(len(LOADS) * self.peers.size)
        results = pack(slots), pack(loads)
        _bridge.run(library.moefuse_exchange_plan, x, size, job, pack(expert_ids), *results)
        return slots.view(self.room, self.top_k, 2), loads

    def send(self, parcels: Tensor) -> Tensor:
        """From [P, ...] to [R, ...]."""
        return self._all_to_all(parcels, self.sent, self.received, sum(self.received))

    def send_back(self, arrived: Tensor) -> Tensor:
        return self._all_to_all(arrived.contiguous(), self.received, self.sent, self.room)

    def _all_to_all(
        self, source: Tensor, to_each: Sequence[int], from_each: Sequence[int], rows: int
    ) -> Tensor:
        target = source.new_empty(rows, *source.shape[1:])
        self.peers.swap(target[: sum(from_each)], source[: sum(to_each)], from_each, to_each)
        return target

    def dispatch(self, x: Tensor) -> Tensor:
        """From [T, H] to [R, H]."""
        x = readable(x)
        parcels = x.new_empty(self.room, x.shape[1])
        _bridge.run(library.moefuse_exchange_pack, x, 0, self._job(x), pack(parcels))
        return self.send(parcels)

    def collect(self, arrived: Tensor) -> Tensor:
        """From [R, H] to each token's sum, [T, H]."""
        parcels = self.send_back(arrived)
        x = parcels.new_empty(self.tokens, parcels.shape[1])
        _bridge.run(library.moefuse_exchange_unpack, x, 0, self._job(x), pack(parcels))
        return x

    def collect_probs(self, arrived: Tensor, dtype: torch.dtype) -> Tensor:
        """From [R, K] to each slot's own value, [T, K]."""
        values = self.send_back(arrived)
        probs = values.new_empty(self.tokens, self.top_k, dtype=dtype)
        x = _bridge.imagined((self.tokens, VECTOR_ELEMENTS), torch.bfloat16, probs.get_device())
        job = self._job(x, probs)
        _bridge.run(library.moefuse_exchange_unpack_probs, probs, 0, job, pack(values.view(-1)))
        return probs


# The routes are no saved tensors, so that checkpointing does not repeat the last collective.


class Transport(torch.autograd.Function):
    """Rows go `there`, and their gradient comes `back`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, there: Way, back: Way) -> Tensor:
        ctx.back = back
        return there(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


class SendSlots(torch.autograd.Function):
    """Gives the ids and the probs that arrive, [R, K] each. `slots` were planned from `probs`."""

    @staticmethod
    def forward(
        ctx: Any, probs: Tensor | None, slots: Tensor, exchange: Exchange
    ) -> tuple[Tensor, Tensor]:
        ctx.exchange, ctx.dtype = exchange, None if probs is None else probs.dtype
        ctx.set_materialize_grads(False)
        ids, bits = exchange.send(slots).unbind(-1)
        return ids, bits.view(torch.float32)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: None, dprobs: Tensor) -> tuple[Tensor, None, None]:
        return ctx.exchange.collect_probs(dprobs, ctx.dtype), None, None
