"""Running a layer with what the ops add to it: managed weights, and buffers for its results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moefuse import _layouts
from moefuse._autograd import BY_AUTOGRAD, Options, WeightManager
from moefuse.ops._managers import Distributed


def _buffer(
    name: str, buffer: Tensor | None, input: Tensor, x: Tensor, width: int
) -> Tensor | None:
    if buffer is None:
        return None
    if not isinstance(buffer, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(buffer).__name__}")
    flat, shaped = [len(x), width], [*input.shape[:-1], width]
    for fits, expected, got in (
        (list(buffer.shape) in (shaped, flat), f"shape {shaped}", list(buffer.shape)),
        (buffer.dtype == x.dtype, x.dtype, buffer.dtype),
        (buffer.device == x.device, f"device {x.device}", buffer.device),
        (buffer.is_contiguous(), "a contiguous tensor", f"strides {list(buffer.stride())}"),
        (not buffer.requires_grad, "a tensor that does not require grad", "one that does"),
        (not _layouts.overlap(buffer, x), "memory of its own", "that of the input"),
    ):
        if not fits:
            raise ValueError(f"{name}: expected {expected}, got {got}")
    return buffer.view(flat)


@torch.compiler.disable(reason="moefuse writes into a caller's buffers in eager mode only")  # type: ignore[untyped-decorator]
def _check_buffers(
    options: Options, input: Tensor, x: Tensor, width: int
) -> tuple[Tensor, Options]:
    output = _buffer("output", options.output, input, x, width)
    grad_input = _buffer("grad_input", options.grad_input, input, x, x.shape[1])
    if x.is_meta:  # nothing is written
        output = grad_input = None
    origin = x if x._base is None else x._base
    if grad_input is not None and origin.is_leaf and x.requires_grad and torch.is_grad_enabled():
        # A leaf would adopt the buffer as its .grad, and the next pass overwrite what it holds.
        x = x.view_as(x)
        x.register_hook(Tensor.clone)
    return x, options._replace(output=output, grad_input=grad_input)


def make(
    input: Tensor,
    x: Tensor,
    width: int,
    first: WeightManager,
    second: WeightManager,
    output: Tensor | None,
    grad_input: Tensor | None,
) -> tuple[Tensor, Options | None]:
    """`x` is `input` as rows of the compute type, and `width` the output's. Returns x to use."""
    if output is not None or grad_input is not None:
        return _check_buffers(Options(first, second, output, grad_input), input, x, width)  # type: ignore[no-any-return]
    return x, None if first is BY_AUTOGRAD and second is BY_AUTOGRAD else Options(first, second)


@torch.compiler.disable(reason="moefuse takes buffers and distributed weights in eager mode only")  # type: ignore[untyped-decorator]
def _run_eagerly(layer: Callable[..., Any], options: Options, *arguments: Any) -> Any:
    return layer(*arguments, options=options)


def run(layer: Callable[..., Any], options: Options | None, *arguments: Any) -> Any:
    if options is not None and (
        options.output is not None
        or options.grad_input is not None
        or isinstance(options.first, Distributed)
        or isinstance(options.second, Distributed)
    ):
        return _run_eagerly(layer, options, *arguments)
    return layer(*arguments, options=options)
