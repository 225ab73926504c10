"""The layers under autograd, on 2D rows.

`linear`, `activation` and `mlp` take the arguments of the forward operators, and are also their
autograd kernels. Eager callers come here directly.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from moefuse import _layouts, _operators, _passes
from moefuse._layouts import Weights

Gradients = Sequence[Tensor | None]
Sink = Callable[[Tensor, Tensor, Tensor], Gradients]
"""Disposes of the weight gradient of (x, dy, counts). Returns what autograd gets instead."""


class WeightManager:
    """How a layer gets one weight, and where its gradient goes: here, simply to autograd."""

    def for_forward(self, leaves: Weights, dtype: torch.dtype) -> tuple[Weights, Weights]:
        """From the tensors that autograd differentiates: those to read, and those to keep."""
        return leaves, leaves

    def for_backward(self, kept: Weights, dtype: torch.dtype) -> Weights:
        return kept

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
    return buffer.detach() if isinstance(results, Tensor) else (buffer.detach(), *results[1:])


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


def _per_leaf(packed: Tensor | None, weights: Weights, leaves: int) -> Gradients:
    if packed is None:
        return [None] * leaves
    return [packed] if _layouts.is_packed(weights) else packed.unbind()


class GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        options: Options,
        x: Tensor,
        counts: Tensor,
        bias: Tensor | None,
        bias_scale: Tensor | None,
        *leaves: Tensor,
    ) -> Any:
        w, kept = options.first.for_forward(list(leaves), x.dtype)
        tensors = x, counts, bias, bias_scale
        if options.output is None:
            run = _kernel_or_operator(_operators.grouped_linear, _passes.linear, (*tensors, *w))
            y = run(*tensors, w)
        else:
            y = _into(options.output, lambda target: _passes.linear(*tensors, w, y=target))
        ctx.save_for_backward(*tensors, *kept)
        ctx.options = options
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        x, counts, bias, bias_scale, *kept = ctx.saved_tensors
        _, needs_dx, _, needs_dbias, needs_dscale, *needs_dw = ctx.needs_input_grad
        manager = ctx.options.first
        sink = manager.open_sink(kept) if any(needs_dw) else None
        w = manager.for_backward(kept, x.dtype)
        dy = dy if sink is None else _for_two_calls(dy)

        wanted = [needs_dx, needs_dbias, needs_dscale, any(needs_dw) and sink is None]
        results = _backward(
            _operators.grouped_linear_backward,
            _passes.linear_backward,
            ctx.options.grad_input if needs_dx else None,
            *(dy, wanted, x, counts, bias, bias_scale, w),
        )
        dx, dbias, dscale, dw = _spread(results, wanted)
        dws = _per_leaf(dw, w, len(needs_dw)) if sink is None else sink(x, dy, counts)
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
    `call` is keep_z, how many of those belong to w1, w1_up and w2, the settings and the options."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, Tensor]:
        keep_z, leaves, settings, (first, second, output, _) = ctx.call = call
        others, w1, w1_up, w2 = _split(tensors, (6, *leaves))
        dtype = others[0].dtype
        w1, kept1 = first.for_forward(w1, dtype)
        w2, kept2 = second.for_forward(w2, dtype)
        inputs = *others, w1, w1_up, w2, *settings
        if output is None:
            run = _kernel_or_operator(_operators.grouped_mlp, _passes.mlp, tensors)
            y, z = run(keep_z, *inputs)
        else:
            y, z = _into(output, lambda target: _passes.mlp(keep_z, *inputs, y=target))

        ctx.save_for_backward(z, *others, *kept1, *w1_up, *kept2)
        ctx.kept_sizes = len(kept1), len(w1_up), len(kept2)
        ctx.mark_non_differentiable(z)
        ctx.set_materialize_grads(False)  # or autograd would make zeros the size of z
        return y, z

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _dz: None) -> tuple[Any, ...]:
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        _, leaves, settings, (first, second, _, grad_input) = ctx.call
        (z,), others, kept1, w1_up, kept2 = _split(ctx.saved_tensors, (1, 6, *ctx.kept_sizes))
        x, counts = others[:2]
        (_, needs_dx, _, *needs_others), *by_leaf = _split(ctx.needs_input_grad, (7, *leaves))
        needs_dw1, needs_dup, needs_dw2 = (any(needs) for needs in by_leaf)
        sink2 = second.open_sink(kept2) if needs_dw2 else None
        sink1 = first.open_sink(kept1) if needs_dw1 else None
        w2, w1 = second.for_backward(kept2, x.dtype), first.for_backward(kept1, x.dtype)
        dy = dy if sink2 is None else _for_two_calls(dy)

        # A sink takes the operands of a weight gradient, dz or h, in place of the gradient.
        wanted = [needs_dx, *needs_others]
        wanted += [needs_dw1 and sink1 is None, needs_dup, needs_dw2 and sink2 is None]
        wanted += [sink1 is not None, sink2 is not None]
        results = _backward(
            _operators.grouped_mlp_backward,
            _passes.mlp_backward,
            grad_input if needs_dx else None,
            *(dy, z, wanted, *others, w1, w1_up, w2, *settings),
        )
        dx, *other_gradients, dw1, dup, dw2, dz, h = _spread(results, wanted)
        dw2s = _per_leaf(dw2, w2, leaves[2]) if sink2 is None else sink2(h, dy, counts)
        dw1s = _per_leaf(dw1, w1, leaves[0]) if sink1 is None else sink1(x, dz, counts)
        dups = _per_leaf(dup, w1_up, leaves[1])
        return None, dx, None, *other_gradients, *dw1s, *dups, *dw2s


# Unless there are options, torch.compile records just the operator, and later finds its derivative.


def linear(
    x: Tensor,
    counts: Tensor,
    bias: Tensor | None,
    bias_scale: Tensor | None,
    w: Weights,
    *,
    options: Options | None = None,
) -> Any:
    if options is None and is_dynamo_compiling():
        return _operators.grouped_linear(x, counts, bias, bias_scale, w)
    return _apply(GroupedLinear, options or _PLAIN, x, counts, bias, bias_scale, *w)


def activation(x: Tensor, probs: Tensor | None, *settings: float) -> Any:
    if is_dynamo_compiling():
        return _operators.scaled_activation(x, probs, *settings)
    return _apply(ScaledActivation, x, probs, settings)


def mlp(keep_z: bool, *inputs: Any, options: Options | None = None) -> Any:
    if options is None and is_dynamo_compiling():
        return _operators.grouped_mlp(keep_z, *inputs)
    w1, w1_up, w2 = inputs[6:9]
    call = keep_z, (len(w1), len(w1_up), len(w2)), inputs[9:], options or _PLAIN
    return _apply(GroupedMlp, call, *inputs[:6], *w1, *w1_up, *w2)


def needs_z(*differentiated_through_z: Tensor | None) -> bool:
    for tensor in differentiated_through_z:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


_operators.registry.impl(_operators.grouped_linear, linear, "Autograd")
_operators.registry.impl(_operators.scaled_activation, activation, "Autograd")
_operators.registry.impl(_operators.grouped_mlp, mlp, "Autograd")
