"""`moe` between two exchanges."""

from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse import _autograd, _inputs, _layouts, _weights, functional
from moefuse._weights import ExpertWeights
from moefuse.activations import Activation, SwiGLU
from moefuse.distributed import _roll_call
from moefuse.distributed._exchange import Collect, Deliver, Exchange
from moefuse.distributed._peers import Group, Peers
from moefuse.distributed._roll_call import Terms
from moefuse.functional import GateUp
from moefuse.recipes import Recipe

_MOST_CAPACITY = 2**30


class ExchangeOutput(NamedTuple):
    y: Tensor
    dropped_slots: Tensor | None
    """With a capacity: how many slots of the whole group found no room. An int64 on the device."""


@torch.compiler.disable(reason="moefuse exchanges tokens in eager mode only")  # type: ignore[untyped-decorator]
def moe(
    x: Tensor,
    w1: ExpertWeights | GateUp,
    w2: ExpertWeights,
    expert_ids: Tensor,
    probs: Tensor | None,
    group: Group | Peers,
    *,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    activation: Activation = SwiGLU(),  # noqa: B008  # frozen
    recipe: Recipe | None = None,
    capacity: int | None = None,
    slot_capacity: int | None = None,
) -> ExchangeOutput:
    """`moefuse.moe` of this rank's tokens, on the experts of all ranks of a group.

    All of them must make this call, and its backward pass, even with no tokens. The gradients of
    the weights and biases are sums over the tokens of all.

    Args:
        w1, w2, b1, b2: of this rank's L experts. Rank r has those numbered from r L on.
        expert_ids: in that numbering. An id of -1, or of all the experts' count, skips its slot.
        capacity: the most tokens that one rank sends to another. Without it none is dropped, but
            the host waits for the device to learn how many there are.
        slot_capacity: with a capacity, the most slots that one rank's experts take in all.
    """
    peers = group if isinstance(group, Peers) else Peers("group", group)
    _inputs.check_x("x", x)
    try:
        check_capacities(capacity, slot_capacity)
        inputs = functional.moe_inputs(x, w1, w2, expert_ids, probs, b1, b2, activation, recipe)
        tokens, expert_ids, probs, *experts = _layouts.readable(inputs[0]), *inputs[1:]
        functional.check_moe((tokens, expert_ids, probs, *experts))
        terms = _terms(inputs, peers.size, capacity or 0, slot_capacity or 0)
        exchange = Exchange(peers, terms, tokens, expert_ids, probs)
    except _inputs.REFUSALS:
        _roll_call.refuse(peers, x.device)
        raise

    arrived = Deliver.apply(exchange, tokens, probs)  # type: ignore[no-untyped-call, unused-ignore]
    results = functional.run_moe((*arrived, *experts), exchange.slot_capacity)
    y = Collect.apply(exchange, results)  # type: ignore[no-untyped-call, unused-ignore]
    return ExchangeOutput(_inputs.unflatten(y, x), exchange.dropped_slots)


def check_capacities(capacity: int | None, slot_capacity: int | None) -> None:
    for name, value in (("capacity", capacity), ("slot_capacity", slot_capacity)):
        if value is not None and not isinstance(value, Integral):
            raise TypeError(f"{name}: expected an int or None, got {value!r}")
        if value is not None and not 1 <= value <= _MOST_CAPACITY:
            raise ValueError(f"{name}: expected 1 to {_MOST_CAPACITY}, got {value}")
    if capacity is None and slot_capacity is not None:
        raise ValueError(f"slot_capacity: expected None, as capacity is, got {slot_capacity}")


def _terms(inputs: tuple[Any, ...], ranks: int, capacity: int, slot_capacity: int) -> Terms:
    x, expert_ids, probs, b1, b2, first, up, second, *_ = inputs
    own_experts, hidden_size, expert_size = _weights.shape_of(second)
    return Terms(
        hidden_size=hidden_size,
        expert_size=expert_size,
        num_experts=ranks * own_experts,
        top_k=expert_ids.shape[1],
        dtype=_roll_call.DTYPES.index(x.dtype),
        capacity=capacity,
        slot_capacity=slot_capacity,
        x_requires_grad=_autograd.any_trained(x),
        probs_requires_grad=_autograd.any_trained(probs),
        y_requires_grad=_autograd.any_trained(x, probs, b1, b2, *first, *up, *second),
    )
