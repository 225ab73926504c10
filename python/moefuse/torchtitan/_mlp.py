"""What the releases of torchtitan share: how their experts reach moefuse."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import spmd_types
from torch import Tensor
from torch.distributed.tensor import DTensor

from moefuse.activations import Activation
from moefuse.functional import GateUp, grouped_mlp, moe
from moefuse.recipes import Recipe


class Mlp(NamedTuple):
    """The experts of this rank, in BF16. Results have the dtype of x."""

    w1: Tensor | GateUp
    w2: Tensor
    b1: Tensor | None
    b2: Tensor | None
    activation: Activation
    recipe: Recipe | None

    def on_tokens(self, x: Tensor, expert_ids: Tensor, scores: Tensor) -> Tensor:
        return self._run(moe, x, expert_ids, scores)

    def on_rows(self, x: Tensor, counts: Tensor, scores: Tensor | None = None) -> Tensor:
        bias_scale = None if self.b2 is None else scores
        return self._run(grouped_mlp, x, counts, scores, bias_scale=bias_scale)

    def _run(
        self, layer: Callable[..., Tensor], x: Tensor, *routing: Tensor | None, **options: Any
    ) -> Tensor:
        options.update(b1=self.b1, b2=self.b2, activation=self.activation, recipe=self.recipe)
        if not spmd_types.is_type_checking():
            return layer(x.bfloat16(), self.w1, self.w2, *routing, **options).to(x.dtype)
        # The checker has no rule for moefuse. Along each mesh axis tokens or weights differ.
        with spmd_types.no_typecheck():
            y = layer(x.bfloat16(), self.w1, self.w2, *routing, **options).to(x.dtype)
        spmd_types.assert_type(y, spmd_types.V)
        return y


def local_bf16(parameter: Tensor) -> Tensor:
    return (parameter.to_local() if isinstance(parameter, DTensor) else parameter).bfloat16()


def stock_class(name: str, config: Any, known: Collection[str]) -> str:
    """Which of torchtitan's own classes a config builds. A subclass may compute anything.

    It goes by name, since importing a model's class would import all of the trainer.
    """
    built = config._owner
    package = built.__module__.partition(".")[0]
    if built.__name__ not in known or package not in ("torchtitan", "torchtitan_recipes"):
        raise TypeError(
            f"{name}: expected torchtitan's {' or '.join(known)}, "
            f"got {built.__module__}.{built.__name__}"
        )
    return str(built.__name__)
