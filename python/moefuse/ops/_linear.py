"""y[r] = weight[e] @ x[r] + scales[r] * bias[e]."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moefuse import _autograd, _formats, _inputs, _weights, quantized, recipes
from moefuse._autograd import BY_AUTOGRAD, WeightManager
from moefuse._inputs import Counts
from moefuse.ops import _managers, _options
from moefuse.ops._delayed import PendingGradient
from moefuse.ops._parameters import Device, GroupedParameters
from moefuse.quantized import QuantizedTensor, WeightCopies
from moefuse.recipes import MXFP8, FP8Block, Recipe

Operands = tuple[torch.dtype, list[Tensor], WeightManager, Tensor | None]
"""An op's share of a call, fused or not: compute type, weight leaves, their manager, and bias."""


class GroupedLinear(GroupedParameters):
    """One linear layer for each of `num_groups` experts. Call it as `op(input, split_sizes)`.

    Args:
        rng_state_tracker_function: returns an object within whose `fork()` weights are drawn.
        accumulate_into_main_grad: weight gradients go to each weight's `main_grad`.
        single_grouped_weight: one parameter `weight`, instead of `weight0`, `weight1`, ...
        single_grouped_bias: likewise.
        delay_wgrad_compute: weight gradients wait for `backward_dw()`.
        scale_bias: the op takes a further input, by which each row scales its bias.
    """

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        delay_wgrad_compute: bool = False,
        scale_bias: bool = False,
    ) -> None:
        self.delay_wgrad_compute = delay_wgrad_compute  # register_parameter() reads it
        super().__init__(
            (num_groups, out_features, in_features),
            bias=bias,
            device=device,
            dtype=dtype,
            rng_state_tracker_function=rng_state_tracker_function,
            single_grouped_weight=single_grouped_weight,
            single_grouped_bias=single_grouped_bias,
        )
        self.accumulate_into_main_grad = accumulate_into_main_grad
        self.scale_bias = scale_bias and bias
        self.num_extra_inputs = 2 if self.scale_bias else 1
        self._pending: deque[PendingGradient] = deque()
        self._wgrad_hooks: list[Callable[[], object]] = []
        self._checked_main_grads: list[int] = []
        self._ticket = _managers.issue_ticket(self)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.in_features}, {self.out_features}, bias={self.has_bias}"

    def forward(
        self,
        input: Tensor,
        split_sizes: Counts,
        scales: Tensor | None = None,
        *,
        output: Tensor | None = None,
        grad_input: Tensor | None = None,
        quantized_weight: QuantizedTensor | WeightCopies | None = None,
    ) -> Tensor:
        """`output` and `grad_input` are buffers of the caller's for those two results.
        `quantized_weight` is read in place of the weights, which still get the gradient."""
        self._check_input(input)
        autocast_dtype = _inputs.autocast_dtype(_inputs.device_kind(input))
        dtype, weights, manager, bias = self._operands(
            self._weights(), quantized_weight, input, autocast_dtype
        )
        x, counts = self._rows(input, dtype), self._counts(split_sizes, input)
        scales = self._bias_scale(scales, input)
        x, options = _options.make(
            input, x, self.out_features, manager, BY_AUTOGRAD, output, grad_input
        )
        keep_x, recipe = _autograd.any_trained(weights[-1]), recipes.number(recipes.resolve())
        inputs = keep_x, x, counts, bias, scales, weights, recipe
        return _inputs.unflatten(_options.run(_autograd.linear, options, *inputs)[0], input)

    def quantize_weight(self, recipe: Recipe | None = None) -> QuantizedTensor | WeightCopies:
        """The weights as they are now, to pass as `quantized_weight` until they change.

        The recipe defaults to that of `moefuse.autocast`, or else to FP8Block(). Under
        torch.autocast they are cast first, as a call would.
        """
        recipe, weights = recipes.resolve(recipe) or FP8Block(), self._weights()
        self._refuse_distributed(weights)
        dtype = _inputs.autocast_dtype(_inputs.device_kind(weights[0]))
        stack = [_inputs.cast(weight.detach(), dtype) for weight in weights]
        shape = self.num_groups, self.out_features, self.in_features

        def copy(format: str, columnwise: bool = False, **options: Any) -> QuantizedTensor:
            layout = _formats.layout_of(format, shape, None, columnwise)
            return quantized.quantize_stack(stack, layout, **options)

        if isinstance(recipe, FP8Block):
            return copy(_formats.SQUARE, power_of_two=recipe.power_of_two)
        if isinstance(recipe, MXFP8):
            return WeightCopies(*(copy(_formats.MXFP8, way).swizzled() for way in (False, True)))
        return copy(_formats.NVFP4_SQUARE).swizzled()

    @staticmethod
    def _refuse_distributed(weights: list[Tensor]) -> None:
        if getattr(weights[0], "is_distributed_weight", False):
            raise ValueError(
                "quantized_weight: expected none with distributed weights, which are shards"
            )

    def _quantized(self, weight: QuantizedTensor | WeightCopies, input: Tensor) -> list[Tensor]:
        arrays, _ = _weights.quantized("quantized_weight", "[E, out, in]", weight, input)
        shape = [self.num_groups, self.out_features, self.in_features]
        if (got := _weights.shape_of(arrays)) != shape:
            raise ValueError(f"quantized_weight: expected shape {shape}, got {got}")
        return arrays

    def _check_input(self, input: Tensor) -> None:
        _inputs.check_x("input", input)
        if input.shape[-1] != self.in_features:
            raise ValueError(
                f"input: expected shape [..., in_features = {self.in_features}], "
                f"got {list(input.shape)}"
            )

    @staticmethod
    def _rows(input: Tensor, dtype: torch.dtype) -> Tensor:
        x = _inputs.flatten(input)
        return x.to(dtype) if x.dtype != dtype and x.is_floating_point() else x

    def _counts(self, split_sizes: Counts, input: Tensor) -> Tensor:
        counts = _inputs.counts_tensor("split_sizes", split_sizes, input)
        if counts.shape != (self.num_groups,):
            raise ValueError(
                f"split_sizes: expected shape [num_groups = {self.num_groups}], "
                f"got {list(counts.shape)}"
            )
        return counts if counts.dtype in (torch.int64, torch.int32) else counts.long()

    def _bias_scale(self, scales: Tensor | None, input: Tensor) -> Tensor | None:
        if (scales is not None) != self.scale_bias:
            expected, got = ("a tensor", "none") if self.scale_bias else ("none", "a tensor")
            raise TypeError(
                f"scales: expected {expected}, as scale_bias is {self.scale_bias}, got {got}"
            )
        return _inputs.per_row("scales", scales, input)

    def _operands(
        self,
        weights: list[Tensor],
        quantized_weight: QuantizedTensor | WeightCopies | None,
        input: Tensor,
        autocast_dtype: torch.dtype | None,
    ) -> Operands:
        first, biases = weights[0], self._biases()
        if (first.is_meta or (biases and biases[0].is_meta)) and not input.is_meta:
            self._materialise(input.device)
        if first.device != input.device:
            raise ValueError(
                f"input: expected device {first.device}, as the weights, got {input.device}"
            )
        trained = [weight.requires_grad for weight in weights]
        if True in trained and False in trained:
            raise ValueError(
                f"requires_grad: expected the same for all of an op's weights, got {trained}"
            )

        dtype = autocast_dtype or first.dtype
        bias = None
        if biases:
            bias = _inputs.cast(
                biases[0] if self.single_grouped_bias else torch.stack(biases), dtype
            )

        read = []
        if quantized_weight is not None:
            self._refuse_distributed(weights)
            read = self._quantized(quantized_weight, input)

        needs_gradient = first.requires_grad and torch.is_grad_enabled()
        manager: _managers.Local | _managers.Distributed
        if getattr(first, "is_distributed_weight", False):
            manager = _managers.Distributed(self, weights)
        elif not (needs_gradient and (self.accumulate_into_main_grad or self.delay_wgrad_compute)):
            leaves = [*read, *weights] if read else _inputs.cast_all(weights, dtype)
            return dtype, leaves, BY_AUTOGRAD, bias
        elif torch.compiler.is_dynamo_compiling():
            manager, weights = _managers.Compiled(self, weights), [*weights, self._ticket]
        else:
            manager = _managers.Local(self, weights)
        if needs_gradient:
            manager.check()
        return dtype, [*read, *weights], manager, bias

    # ---- Delayed weight gradients ----

    def need_backward_dw(self) -> bool:
        return self.delay_wgrad_compute

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], object]) -> None:
        """`hook` is called with no argument after each weight gradient of `backward_dw()`."""
        self._wgrad_hooks.append(hook)

    def backward_dw(self) -> None:
        """Adds the oldest delayed weight gradient, if there is one, to main_grad or to .grad."""
        if not self._pending:
            return
        self._pending.popleft().run()
        for hook in self._wgrad_hooks:
            hook()

    # A trainer reads `skip_backward_post_hook` before the first call, so it must be on the weights
    # however they come: made here, assigned, moved from the meta device, or copied.

    def _mark_delayed(self, parameters: Mapping[str, Any]) -> None:
        for name, parameter in parameters.items():
            if self.delay_wgrad_compute and parameter is not None and name.startswith("weight"):
                parameter.skip_backward_post_hook = True

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._mark_delayed({name: param})

    def _apply(self, *arguments: Any, **keywords: Any) -> "GroupedLinear":
        super()._apply(*arguments, **keywords)  # type: ignore[no-untyped-call]
        self._mark_delayed(self._parameters)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._mark_delayed(self._parameters)
        self._pending = deque()
        self._ticket = _managers.issue_ticket(self)
