"""The layers under autograd, on 2D rows.

`linear`, `activation`, `mlp` and `moe` take the arguments of the forward operators, and are also
their autograd kernels. Eager callers come here directly.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from moefuse import _layouts, _operators, _passes
from moefuse._layouts import Weights

Gradients = Sequence[Tensor | None]
Sink = Callable[[Tensor, Tensor, Tensor, int], Gradients]
"""Disposes of the weight gradient of (x, dy, counts, recipe). Returns what autograd gets instead.

Under a recipe, x and dy are its blocks.
"""


class WeightManager:
    """How a layer gets one weight, and where its gradient goes: here, simply to autograd."""

    def for_forward(self, leaves: Weights, dtype: torch.dtype) -> tuple[Weights, Weights]:
        """From the tensors that autograd differentiates: those to read, and those to keep."""
        return leaves, leaves

    def for_backward(self, kept: Weights, dtype: torch.dtype) -> Weights:
        return kept

    def for_sink(self, leaves: Weights) -> Weights:
        """What to keep of them if the layer reads a quantized form instead."""
        return []

    def open_sink(self, kept: Weights) -> Sink | None:
        """None to have the layer compute the gradient. Raises before anything is written."""
        return None


BY_AUTOGRAD = WeightManager()


class Options(NamedTuple):
    """What moefuse.ops adds to a layer. The buffers are 2D, contiguous and checked."""

    first: WeightManager = BY_AUTOGRAD
    second: WeightManager = BY_AUTOGRAD
    output: Tensor | None = None
    grad_input: Tensor | None = None


_PLAIN = Options()
_ORDINARY_TYPES = frozenset([Tensor, Parameter, type(None)])


def _kernel_or_operator(operator: Any, kernel: Callable[..., Any], tensors: Sequence[Any]) -> Any:
    """On discrete weights the dispatcher takes longer than all of a pass's launches. So it is
    called only when a compiler, a dispatch mode or a tensor subclass has something to say."""
    if is_dynamo_compiling():
        return operator
    ordinary = _ORDINARY_TYPES.issuperset(map(type, tensors)) and not tensors[0].is_meta
    if ordinary and torch._C._len_torch_dispatch_stack() == 0:
        return kernel

    def below_autograd(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    return below_autograd


def _apply(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    if is_dynamo_compiling():
        return function.apply(*arguments)
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "moefuse has no forward-mode derivatives, and does not work under torch.func transforms"
        )
    # What Function.apply calls, after a pass over all arguments that only torch.func needs.
    return super(torch.autograd.Function, function).apply(*arguments)  # type: ignore[misc]


def _differentiates() -> bool:
    """In any mode. no_grad leaves the forward one on, and _apply() must then refuse it."""
    return (
        torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )


def _backward(
    operator: Any, kernel: Callable[..., Any], dx: Tensor | None, *arguments: Any
) -> Sequence[Tensor]:
    if dx is None:
        return operator(*arguments)  # type: ignore[no-any-return]
    if torch.is_grad_enabled():
        raise NotImplementedError("moefuse has no second derivatives")
    if _layouts.overlap(dx, arguments[0]):
        raise ValueError(
            "grad_input: expected memory of its own, got that of the output's gradient"
        )
    return _into(dx, lambda target: kernel(*arguments, dx=target))  # type: ignore[no-any-return]


def _into(buffer: Tensor, write: Callable[[Tensor], Any]) -> Any:
    """Runs a pass with the caller's buffer for its first result.

    Autograd gets an alias, so that the buffer itself stays out of the graph and can be used again.
    """
    target = buffer.detach() if _layouts.is_readable(buffer) else torch.empty_like(buffer)
    results = write(target)
    if target.data_ptr() == buffer.data_ptr():
        torch.autograd.graph.increment_version(buffer)
        return results
    buffer.copy_(target)
    return [buffer.detach(), *results[1:]]


def _for_two_calls(dy: Tensor) -> Tensor:
    """A pass and a sink would each copy a broadcast or transposed dy."""
    return dy if dy.stride(-1) == 1 else dy.contiguous()


def _split(items: Sequence[Any], sizes: Sequence[int]) -> list[list[Any]]:
    parts, begin, items = [], 0, list(items)
    for size in sizes:
        end = begin + size
        parts.append(items[begin:end])
        begin = end
    return parts


def _spread(results: Sequence[Tensor], wanted: Sequence[bool]) -> list[Any]:
    remaining = iter(results)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def _open(manager: WeightManager, leaves: Weights, dtype: torch.dtype) -> tuple[Weights, Weights]:
    """The tensors of a weight to read, and those to keep."""
    if copies := _layouts.quantized_copies(leaves):
        quantized = sum(map(len, copies))
        return copies[0], [*leaves[:quantized], *manager.for_sink(leaves[quantized:])]
    return manager.for_forward(leaves, dtype)


class _Weight:
    """One weight in the backward pass. `rank` is that of its last leaf."""

    def __init__(
        self, manager: WeightManager, kept: Weights, needs: Sequence[bool], rank: int
    ) -> None:
        self.copies = _layouts.quantized_copies(kept)
        self.quantized = sum(map(len, self.copies))  # this many leaves lead, without gradients
        self.others, self.is_packed = len(needs) - self.quantized, rank != 2
        self.manager, self.kept = manager, kept
        self.sink = manager.open_sink(kept) if any(needs) else None
        self.needs_gradient = any(needs) and self.sink is None  # from the layer itself

    def to_read(self, dtype: torch.dtype) -> Weights:
        return self.copies[-1] if self.copies else self.manager.for_backward(self.kept, dtype)

    def gradients(self, packed: Tensor | None, *sink_operands: Any) -> Gradients:
        """One for each leaf."""
        others: Gradients = [None] * self.others
        if self.sink is not None:
            others = self.sink(*sink_operands)
        elif packed is not None:
            others = [packed] if self.is_packed else packed.unbind()
        return [*[None] * self.quantized, *others]


def _keep(ctx: Any, by_products: Sequence[Tensor], *others: Tensor | None) -> None:
    ctx.save_for_backward(*others)
    ctx.mark_non_differentiable(*by_products)
    ctx.set_materialize_grads(False)  # or autograd would make zeros of their size


class GroupedLinear(torch.autograd.Function):
    """`call` is keep_x, the recipe and the options."""

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[bool, int, Options],
        x: Tensor,
        counts: Tensor,
        bias: Tensor | None,
        bias_scale: Tensor | None,
        *leaves: Tensor,
    ) -> Any:
        keep_x, recipe, options = ctx.call = call
        ctx.rank = leaves[-1].ndim
        w, kept = _open(options.first, list(leaves), x.dtype)
        tensors = x, counts, bias, bias_scale
        inputs = keep_x, *tensors, w, recipe
        if options.output is None:
            run = _kernel_or_operator(_operators.grouped_linear, _passes.linear, (*tensors, *w))
            results = run(*inputs)
        else:
            results = _into(options.output, lambda target: _passes.linear(*inputs, y=target))
        _keep(ctx, results[1:], results[-1] if recipe else x, *tensors[1:], *kept)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Any, ...]:
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        _keep_x, recipe, options = ctx.call
        x, counts, bias, bias_scale, *kept = ctx.saved_tensors
        _call, needs_dx, _counts, needs_dbias, needs_dscale, *needs_dw = ctx.needs_input_grad
        weight = _Weight(options.first, kept, needs_dw, ctx.rank)
        w, has_sink = weight.to_read(dy.dtype), weight.sink is not None
        dy = _for_two_calls(dy) if has_sink else dy

        wanted = [needs_dx, needs_dbias, needs_dscale, weight.needs_gradient]
        wanted += [recipe != 0 and has_sink]
        results = _backward(
            _operators.grouped_linear_backward,
            _passes.linear_backward,
            options.grad_input if needs_dx else None,
            *(dy, wanted, x, counts, bias, bias_scale, w, recipe),
        )
        dx, dbias, dscale, dw, dy_blocks = _spread(results, wanted)
        dws = weight.gradients(dw, x, dy_blocks if recipe else dy, counts, recipe)
        return None, dx, None, dbias, dscale, *dws


class ScaledActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, probs: Tensor | None, settings: Sequence[float]) -> Any:
        ctx.save_for_backward(x, probs)
        ctx.settings = settings
        run = _kernel_or_operator(_operators.scaled_activation, _passes.activation, (x, probs))
        return run(x, probs, *settings)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        wanted = ctx.needs_input_grad[:2]
        arguments = dy, wanted, *ctx.saved_tensors, *ctx.settings
        return *_spread(_operators.scaled_activation_backward(*arguments), wanted), None


class GroupedMlp(torch.autograd.Function):
    """Its tensors are x, counts, probs, b1, b2, bias_scale, and then the leaves of the weights.
    `call` is keep_x and keep_z, how many leaves belong to w1, w1_up and w2, the recipe and the
    activation's settings, and the options."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, ...]:
        keeps, leaves, settings, (first, second, output, _) = ctx.call = call
        (x, *others), w1, w1_up, w2 = _split(tensors, (6, *leaves))
        ctx.ranks, dtype = (w1[-1].ndim, w1_up[-1].ndim if w1_up else 0, w2[-1].ndim), x.dtype
        w1, kept1 = _open(first, w1, dtype)
        w1_up, kept_up = _open(BY_AUTOGRAD, w1_up, dtype) if w1_up else ([], [])
        w2, kept2 = _open(second, w2, dtype)
        inputs: Any = *keeps, x, *others, w1, w1_up, w2, *settings
        if output is None:
            results = _kernel_or_operator(_operators.grouped_mlp, _passes.mlp, tensors)(*inputs)
        else:
            results = _into(output, lambda target: _passes.mlp(*inputs, y=target))

        recipe, z = settings[0], results[1]
        _keep(ctx, results[1:], z, results[-1] if recipe else x, *others, *kept1, *kept_up, *kept2)
        ctx.kept_sizes = len(kept1), len(kept_up), len(kept2)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Any, ...]:
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        _keeps, leaves, settings, (first, second, _output, grad_input) = ctx.call
        (z,), others, *kept = _split(ctx.saved_tensors, (1, 6, *ctx.kept_sizes))
        (x, counts), recipe = others[:2], settings[0]
        needs, *by_leaf = _split(ctx.needs_input_grad, (7, *leaves))
        needs_dx, needs_others = needs[1], needs[3:]
        weight2 = _Weight(second, kept[2], by_leaf[2], ctx.ranks[2])
        weight1 = _Weight(first, kept[0], by_leaf[0], ctx.ranks[0])
        weight_up = _Weight(BY_AUTOGRAD, kept[1], by_leaf[1], ctx.ranks[1])
        w2, w1, w1_up = (weight.to_read(dy.dtype) for weight in (weight2, weight1, weight_up))
        has_sink1, has_sink2 = weight1.sink is not None, weight2.sink is not None
        dy = _for_two_calls(dy) if has_sink2 else dy

        # A sink takes the operands of a weight gradient in place of the gradient.
        wanted = [needs_dx, *needs_others]
        wanted += [weight.needs_gradient for weight in (weight1, weight_up, weight2)]
        wanted += [has_sink1, has_sink2, recipe != 0 and has_sink2]
        results = _backward(
            _operators.grouped_mlp_backward,
            _passes.mlp_backward,
            grad_input if needs_dx else None,
            *(dy, z, wanted, *others, w1, w1_up, w2, *settings),
        )
        dx, *other_gradients, dw1, dup, dw2, dz, h, dy_blocks = _spread(results, wanted)
        dw2s = weight2.gradients(dw2, h, dy_blocks if recipe else dy, counts, recipe)
        dw1s = weight1.gradients(dw1, x, dz, counts, recipe)
        return None, dx, None, *other_gradients, *dw1s, *weight_up.gradients(dup), *dw2s


class RoutedMlp(torch.autograd.Function):
    """Its tensors are x, expert_ids, probs, b1, b2, and then the leaves of the weights. `call` is
    keep_z, how many leaves belong to w1, w1_up and w2, and the operator's other arguments."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, ...]:
        keep_z, leaves, settings = ctx.call = call
        (x, *others), *weights = _split(tensors, (5, *leaves))
        ctx.ranks = [weight[-1].ndim if weight else 0 for weight in weights]
        read, kept = zip(*(_open(BY_AUTOGRAD, weight, x.dtype) for weight in weights), strict=True)
        run = _kernel_or_operator(_operators.moe, _passes.moe, tensors)
        y, z = run(keep_z, x, *others, *read, *settings)

        trains_w1 = any(ctx.needs_input_grad[6 : 6 + leaves[0] + leaves[1]])
        _keep(ctx, [z], z, x if trains_w1 else None, *others, *chain(*kept))
        ctx.kept_sizes = [len(weight) for weight in kept]
        return y, z

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Any, ...]:
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        _keep_z, leaves, settings = ctx.call
        (z, x, *others), *kept = _split(ctx.saved_tensors, (6, *ctx.kept_sizes))
        (_call, needs_dx, _ids, *needs_others), *by_leaf = _split(
            ctx.needs_input_grad, (6, *leaves)
        )
        weights = [_Weight(BY_AUTOGRAD, *own) for own in zip(kept, by_leaf, ctx.ranks, strict=True)]

        wanted = [needs_dx, *needs_others, *(weight.needs_gradient for weight in weights)]
        read = [weight.to_read(dy.dtype) for weight in weights]
        x = dy if x is None else x  # of which only the shape then matters
        results = _operators.moe_backward(dy, z, wanted, x, *others, *read, *settings)
        dx, dprobs, db1, db2, *dws = _spread(results, wanted)
        return None, dx, None, dprobs, db1, db2, *chain(*map(_Weight.gradients, weights, dws))


# Unless there are options, torch.compile records just the operator, and later finds its derivative.


def linear(keep_x: bool, *inputs: Any, options: Options | None = None) -> list[Tensor]:
    if options is None and is_dynamo_compiling():
        return _operators.grouped_linear(keep_x, *inputs)  # type: ignore[no-any-return]
    *tensors, w, recipe = inputs
    return list(_apply(GroupedLinear, (keep_x, recipe, options or _PLAIN), *tensors, *w))


def activation(x: Tensor, probs: Tensor | None, *settings: float) -> Any:
    if is_dynamo_compiling():
        return _operators.scaled_activation(x, probs, *settings)
    return _apply(ScaledActivation, x, probs, settings)


def mlp(keep_x: bool, keep_z: bool, *inputs: Any, options: Options | None = None) -> list[Tensor]:
    if options is None and is_dynamo_compiling():
        return _operators.grouped_mlp(keep_x, keep_z, *inputs)  # type: ignore[no-any-return]
    w1, w1_up, w2 = inputs[6:9]
    call = (keep_x, keep_z), (len(w1), len(w1_up), len(w2)), inputs[9:], options or _PLAIN
    return list(_apply(GroupedMlp, call, *inputs[:6], *w1, *w1_up, *w2))


def moe(keep_z: bool, *inputs: Any) -> list[Tensor]:
    if is_dynamo_compiling():
        return _operators.moe(keep_z, *inputs)  # type: ignore[no-any-return]
    w1, w1_up, w2 = weights = inputs[5:8]
    tensors = *inputs[:5], *w1, *w1_up, *w2
    if not _differentiates():  # as in decoding, where autograd would add a third to the host's time
        run = _kernel_or_operator(_operators.moe, _passes.moe, tensors)
        return list(run(keep_z, *inputs[:5], *map(_layouts.read_forward, weights), *inputs[8:]))
    call = keep_z, (len(w1), len(w1_up), len(w2)), inputs[8:]
    return list(_apply(RoutedMlp, call, *tensors))


def any_trained(*tensors: Tensor | None) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


_operators.registry.impl(_operators.grouped_linear, linear, "Autograd")
_operators.registry.impl(_operators.scaled_activation, activation, "Autograd")
_operators.registry.impl(_operators.grouped_mlp, mlp, "Autograd")
_operators.registry.impl(_operators.moe, moe, "Autograd")
