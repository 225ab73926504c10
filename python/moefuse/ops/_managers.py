"""Weights whose gradient does not go through autograd: see _autograd.WeightManager."""

import itertools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moefuse import _inputs, _operators
from moefuse._autograd import Gradients, Sink, WeightManager
from moefuse._layouts import Weights
from moefuse.ops import _main_grad
from moefuse.ops._delayed import PendingGradient

if TYPE_CHECKING:
    from moefuse.ops._linear import GroupedLinear


class Local(WeightManager):
    """The gradient goes to main_grad, or waits for backward_dw(), or both."""

    def __init__(self, op: "GroupedLinear", weights: Weights) -> None:
        self.op = op
        self.weights = weights

    def _named(self) -> _main_grad.NamedWeights:
        return dict(zip(self.op._weight_names, self.weights, strict=True))

    def _check_main_grads(self) -> None:
        """Buffers that passed before are spared this early look. The backward pass checks all."""
        identities = [id(getattr(weight, "main_grad", None)) for weight in self.weights]
        if identities != self.op._checked_main_grads:
            _main_grad.check(self._named())
            self.op._checked_main_grads = identities

    def check(self) -> None:
        if self.op.accumulate_into_main_grad:
            self._check_main_grads()
        elif not all(weight.is_leaf for weight in self.weights):
            raise ValueError(
                "delay_wgrad_compute: expected weights that are leaves, to have a .grad, "
                "got ones computed from other tensors"
            )

    def for_forward(self, leaves: Weights, dtype: torch.dtype) -> tuple[Weights, Weights]:
        weights = _inputs.cast_all(leaves, dtype)
        return weights, weights

    def open_delivery(self) -> Callable[..., None]:
        """What disposes of the gradient, as a Sink does. Raises before anything is written."""
        into_main_grad = self.op.accumulate_into_main_grad
        main_grads = _main_grad.targets(self._named()) if into_main_grad else None

        @torch.no_grad()
        def deliver(x: Tensor, dy: Tensor, counts: Tensor, recipe: int) -> None:
            operands = x, dy, counts
            if main_grads is None or self.op.delay_wgrad_compute:
                self.op._pending.append(PendingGradient(operands, recipe, self.weights, main_grads))
            else:
                _operators.weight_gradient(*operands, recipe, *main_grads)
            if into_main_grad:
                _main_grad.mark_added(self.weights)

        return deliver

    def open_sink(self, kept: Weights) -> Sink:
        deliver = self.open_delivery()

        def sink(*operands: Any) -> Gradients:
            deliver(*operands)
            return self._in_place_of_gradients()

        return sink

    def _in_place_of_gradients(self) -> Gradients:
        if self.op.accumulate_into_main_grad:
            return _main_grad.placeholders(self.weights)
        return [None] * len(self.weights)


_serial_numbers = itertools.count()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _next_serial_number() -> int:
    return next(_serial_numbers)


class Compiled(Local):
    """Local, within a compiled graph, which can neither set flags nor fill a queue.

    So the graph calls an opaque operator that does. It finds the op by a ticket: a tensor, so that
    all layers can share one graph, and a last leaf, so that its gradient keeps the call alive.
    A serial number keeps the compiler from merging two calls on the same tensors into one.
    """

    def __init__(self, op: "GroupedLinear", weights: Weights) -> None:
        super().__init__(op, weights)
        self.serial_number = _next_serial_number()

    def _check_main_grads(self) -> None:
        _main_grad.check(self._named())

    def for_forward(self, leaves: Weights, dtype: torch.dtype) -> tuple[Weights, Weights]:
        weights = _inputs.cast_all(leaves[:-1], dtype)
        return weights, [*weights, leaves[-1]]

    def for_backward(self, kept: Weights, dtype: torch.dtype) -> Weights:
        return kept[:-1]

    def for_sink(self, leaves: Weights) -> Weights:
        return leaves[-1:]

    def open_sink(self, kept: Weights) -> Sink:
        def sink(*operands: Any) -> Gradients:
            return [
                *self._in_place_of_gradients(),
                _redeem(*operands, kept[-1], self.serial_number),
            ]

        return sink


_ticket_holders: "weakref.WeakValueDictionary[int, GroupedLinear]" = weakref.WeakValueDictionary()


def issue_ticket(op: "GroupedLinear") -> Tensor:
    _ticket_holders[id(op)] = op
    return torch.tensor([id(op)], dtype=torch.float64, device="cpu", requires_grad=True)


def _deliver_for_ticket(
    x: Tensor, dy: Tensor, counts: Tensor, recipe: int, ticket: Tensor, _serial: int
) -> Tensor:
    op = _ticket_holders[int(ticket.item())]
    if op.delay_wgrad_compute:  # the graph reuses its buffers as soon as this returns
        x, dy, counts = x.clone(), dy.clone(), counts.clone()
    Local(op, op._weights()).open_delivery()(x, dy, counts, recipe)
    return torch.zeros_like(ticket)


_redeem = _operators.define(
    "redeem_ticket(Tensor x, Tensor dy, Tensor counts, int recipe, Tensor ticket, int serial)"
    " -> Tensor",
    _deliver_for_ticket,
    lambda _x, _dy, _counts, _recipe, ticket, _serial: torch.empty_like(ticket),
    tags=[torch.Tag.cudagraph_unsafe],
)


class Distributed(WeightManager):
    """The parameters are shards. The first speaks for all: it gathers them for each pass, and it
    reduces their full-size gradients into main_grad."""

    def __init__(self, op: "GroupedLinear", shards: Weights) -> None:
        for option in ("delay_wgrad_compute", "single_grouped_weight"):
            if getattr(op, option):
                raise ValueError(f"{option}: expected False with distributed weights, got True")
        self.op = op
        self.shards = shards
        self.leader: Any = shards[0]

    def check(self) -> None:
        if self.op.accumulate_into_main_grad:
            for name, shard in zip(self.op._weight_names, self.shards, strict=True):
                _main_grad.require(name, shard)

    def for_forward(self, leaves: Weights, dtype: torch.dtype) -> tuple[Weights, Weights]:
        return self._plain(self.leader.materialize_group_for_forward(), dtype), []

    def for_backward(self, kept: Weights, dtype: torch.dtype) -> Weights:
        return self._plain(self.leader.materialize_group_for_backward(), dtype)

    @staticmethod
    def _plain(gathered: Tensor | Weights, dtype: torch.dtype) -> Weights:
        weights = [gathered] if isinstance(gathered, Tensor) else gathered
        return _inputs.cast_all([weight.detach().as_subclass(Tensor) for weight in weights], dtype)

    def open_sink(self, kept: Weights) -> Sink:
        self.check()
        main_grad = getattr(self.leader, "main_grad", None)
        dtype = (self.leader if main_grad is None else main_grad).dtype
        shape = self.op.num_groups, self.op.out_features, self.op.in_features

        @torch.no_grad()
        def sink(x: Tensor, dy: Tensor, counts: Tensor, recipe: int) -> Gradients:
            scratch = x.new_empty(shape, dtype=dtype)
            _operators.weight_gradient(x, dy, counts, recipe, [scratch], False)
            self.leader.finalize_group_grads(list(scratch) if len(scratch) > 1 else scratch[0])
            _main_grad.mark_added(self.shards)
            return _main_grad.placeholders(self.shards)

        return sink
