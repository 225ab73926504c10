"""Tokens to the ranks that they need, as parcels, and back: see moefuse_exchange in moefuse.h.

Either way is the other's transpose, and so its backward pass.

Without a capacity the device idles from the roll call until the experts' first kernel. So all that
does not depend on the sizes is done before it, and a parcel's slots travel at the end of its row.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moefuse import _bridge
from moefuse._layouts import VECTOR_ELEMENTS, readable
from moefuse._library import EXCHANGE_SETTINGS, library, pack
from moefuse.distributed._peers import Peers
from moefuse.distributed._roll_call import LOADS, RollCall, Terms

_LINE_INTS = 32  # slots fill whole cache lines, so that rows stay as aligned as they were


class Exchange:
    """One call's routes. T tokens have room for P parcels here, and R parcels arrive.

    Making it plans and packs the parcels, with no collective yet.
    """

    def __init__(
        self, peers: Peers, terms: Terms, x: Tensor, expert_ids: Tensor, probs: Tensor | None
    ) -> None:
        self._peers, self._terms, self._tokens = peers, terms, len(x)
        ranks, top_k, capacity = peers.size, terms.top_k, terms.capacity
        self._room = ranks * capacity if capacity else len(x) * min(top_k, ranks)
        self._sent = self._received = [capacity] * ranks  # parcels, by rank
        self.slot_capacity = terms.slot_capacity
        self.dropped_slots: Tensor | None = None

        self._routes = x.new_empty(2 * len(x) * top_k, dtype=torch.int32)
        self._settings = EXCHANGE_SETTINGS.pack(top_k, terms.num_experts, ranks, capacity)
        job = self._job(x, probs)
        size = _bridge.workspace_bytes(library.moefuse_exchange_workspace, job)
        slots = self._routes.new_empty(self._room, 2 * top_k)
        self._loads = self._routes.new_empty(len(LOADS) * ranks)
        results = pack(slots.view(-1)), pack(self._loads)
        _bridge.run(library.moefuse_exchange_plan, x, size, job, pack(expert_ids), *results)

        row_ints = x.shape[1] * x.itemsize // 4
        self._slot_columns = slice(row_ints, row_ints + 2 * top_k)
        self._outbox = slots.new_empty(self._room, row_ints + 2 * top_k + -2 * top_k % _LINE_INTS)
        self._outbox[:, self._slot_columns] = slots
        self._pack(x, self._outbox.view(x.dtype)[:, : x.shape[1]])

    def _job(self, x: Tensor | bytes, probs: Tensor | None = None) -> bytes:
        return pack(x, probs, self._routes, self._settings)

    def _pack(self, x: Tensor, parcels: Tensor) -> None:
        _bridge.run(library.moefuse_exchange_pack, x, 0, self._job(x), pack(parcels))

    def _send(self, parcels: Tensor) -> Tensor:
        """From [P, ...] to [R, ...]."""
        arrived = parcels.new_empty(sum(self._received), parcels.shape[1])
        self._peers.swap(arrived, parcels[: sum(self._sent)], self._received, self._sent)
        return arrived

    def _send_back(self, arrived: Tensor) -> Tensor:
        parcels = arrived.new_empty(self._room, arrived.shape[1])
        source = arrived.contiguous()
        self._peers.swap(parcels[: sum(self._sent)], source, self._sent, self._received)
        return parcels

    def deliver(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """Once. Gives the tokens that arrive, [R, H], and their ids and probs, [R, K] each."""
        roll_call = RollCall(self._peers, self._terms, self._loads)
        if self._terms.capacity:
            roll_call.require_agreement()
            self.dropped_slots = roll_call.dropped_slots()
        else:  # it gets no slots only if it gets no parcels, so 0 can go on to mean no limit
            self._sent, self._received, self.slot_capacity = roll_call.read_sizes()
        inbox = self._send(self._outbox)
        del self._outbox
        ids, probs = inbox[:, self._slot_columns].unflatten(1, (-1, 2)).unbind(2)
        return inbox.view(dtype)[:, : self._terms.hidden_size], ids, probs.view(torch.float32)

    def dispatch(self, x: Tensor) -> Tensor:
        """Other rows on the same routes, from [T, H] to [R, H]."""
        parcels = x.new_empty(self._room, x.shape[1])
        self._pack(readable(x), parcels)
        return self._send(parcels)

    def collect(self, arrived: Tensor) -> Tensor:
        """From [R, H] to each token's sum, [T, H]."""
        parcels = self._send_back(arrived)
        x = parcels.new_empty(self._tokens, parcels.shape[1])
        _bridge.run(library.moefuse_exchange_unpack, x, 0, self._job(x), pack(parcels))
        return x

    def collect_probs(self, arrived: Tensor, dtype: torch.dtype) -> Tensor:
        """From [R, K] to each slot's own value, [T, K]."""
        values = self._send_back(arrived)
        probs = values.new_empty(self._tokens, self._terms.top_k, dtype=dtype)
        x = _bridge.imagined((self._tokens, VECTOR_ELEMENTS), torch.bfloat16, probs.get_device())
        job = self._job(x, probs)
        _bridge.run(library.moefuse_exchange_unpack_probs, probs, 0, job, pack(values.view(-1)))
        return probs


# The routes are no saved tensors, so that checkpointing does not repeat the last collective.


class Deliver(torch.autograd.Function):
    """x and probs are those that the exchange was made of."""

    @staticmethod
    def forward(ctx: Any, exchange: Exchange, x: Tensor, probs: Tensor | None) -> Any:
        ctx.exchange, ctx.probs_dtype = exchange, None if probs is None else probs.dtype
        arrived = exchange.deliver(x.dtype)
        needs = zip(arrived[::2], (x, probs), strict=True)
        ctx.mark_non_differentiable(
            *(t for t, own in needs if own is None or not own.requires_grad)
        )
        ctx.set_materialize_grads(False)
        return arrived

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dx: Tensor | None, _: None, dprobs: Tensor | None) -> Any:
        return (
            None,
            None if dx is None else ctx.exchange.collect(dx),
            None if dprobs is None else ctx.exchange.collect_probs(dprobs, ctx.probs_dtype),
        )


class Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: Exchange, results: Tensor) -> Tensor:
        ctx.exchange = exchange
        return exchange.collect(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        return None, ctx.exchange.dispatch(dy)
