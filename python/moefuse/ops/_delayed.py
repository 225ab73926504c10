"""A weight gradient that waits for backward_dw()."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moefuse import _operators

_OPERANDS = ("input", "output gradient", "split_sizes")


class PendingGradient:
    def __init__(
        self,
        operands: Sequence[Tensor],
        recipe: int,
        weights: Sequence[Tensor],
        main_grads: tuple[list[Tensor], bool] | None,
    ) -> None:
        """`operands` are x, dy and counts. Without `main_grads` it goes to the weights' .grad."""
        self.operands = [operand.detach() for operand in operands]
        self.versions = [operand._version for operand in self.operands]
        self.recipe = recipe
        self.weights = weights
        self.main_grads = main_grads

    def run(self) -> None:
        for name, operand, version in zip(_OPERANDS, self.operands, self.versions, strict=True):
            if operand._version != version:
                raise RuntimeError(
                    f"backward_dw: the layer's {name} was modified in place after backward"
                )
            if operand.is_cuda:  # this stream may not be the one that frees it
                operand.record_stream(torch.cuda.current_stream(operand.device))
        _operators.weight_gradient(*self.operands, self.recipe, *(self.main_grads or self._grads()))

    def _grads(self) -> tuple[list[Tensor], bool]:
        """Each weight's .grad, made if need be, and whether to add to them."""
        accumulate = any(weight.grad is not None for weight in self.weights)
        make = torch.zeros_like if accumulate else torch.empty_like
        grads = []
        for weight in self.weights:
            if weight.grad is None:
                weight.grad = make(weight, dtype=weight.grad_dtype)
            grads.append(weight.grad)
        return grads, accumulate
