"""A chain of modules that fuses the ops among them."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moefuse import _inputs, recipes
from moefuse.ops._fusion import Chain, Keywords, run_fused
from moefuse.ops._linear import GroupedLinear
from moefuse.ops._report import FusionReport, make_report

OpKeywords = Mapping[nn.Module | int, Mapping[str, Any]]


class Sequential(nn.Sequential):
    """Runs each GroupedLinear, scaled activation, GroupedLinear as one fused MLP where it can.

    The ops consume the extra inputs in order, as in `mlp(x, split_sizes, probs, split_sizes)`.
    Other modules get the previous output alone.
    """

    def __init__(self, *modules: Any) -> None:
        is_named = len(modules) == 1 and isinstance(modules[0], Mapping)
        super().__init__(*([OrderedDict(modules[0])] if is_named else modules))
        self._chain = Chain([])

    def __add__(self, other: Iterable[nn.Module]) -> "Sequential":
        return Sequential(*self, *other)

    def _current_chain(self) -> Chain:
        modules = list(self._modules.items())
        if torch.compiler.is_dynamo_compiling():
            return Chain(modules)
        if modules != self._chain.modules:
            self._chain = Chain(modules)
        return self._chain

    def forward(
        self, input: Tensor, *extra_inputs: Any, op_kwargs: OpKeywords | None = None
    ) -> Tensor:
        """`op_kwargs` maps an op, or its index, to keywords for its forward()."""
        if not isinstance(input, Tensor):
            raise TypeError(f"input: expected a tensor, got {type(input).__name__}")
        keywords = self._keywords(op_kwargs) if op_kwargs else {}
        autocast_dtype = _inputs.autocast_dtype(_inputs.device_kind(input))
        steps = self._current_chain().plan(extra_inputs, keywords, autocast_dtype is not None)
        for links, weights_or_reason in steps:
            if isinstance(weights_or_reason, str):
                key, op, begin, end = links[0]
                input = op(input, *extra_inputs[begin:end], **keywords.get(key, {}))
            else:
                input = run_fused(
                    links, weights_or_reason, input, extra_inputs, keywords, autocast_dtype
                )
        return input

    def fusion_report(
        self,
        input: Tensor | None = None,
        *extra_inputs: Any,
        op_kwargs: OpKeywords | None = None,
        device: torch.device | str | None = None,
    ) -> FusionReport:
        """What a call would fuse, on which kernels, and why not the rest. Nothing runs.

        Give it the arguments of a call to have those judged too. `device` defaults to that of the
        input or else of the parameters. Either autocast counts if it is on.
        """
        like = next(self.parameters(), torch.empty(0)) if input is None else input
        device = torch.device(like.device if device is None else device)
        autocast_dtype, chain = _inputs.autocast_dtype(device.type), self._current_chain()
        if input is None:
            extra_inputs = (None,) * chain.num_extra_inputs
        steps = chain.plan(
            extra_inputs, self._keywords(op_kwargs or {}), autocast_dtype is not None
        )
        return make_report(steps, device, like.dtype, autocast_dtype, recipes.resolve())

    def _keywords(self, op_kwargs: OpKeywords) -> Keywords:
        by_key = {}
        for target, keywords in op_kwargs.items():
            keys = [
                key
                for index, (key, op) in enumerate(self._modules.items())
                if isinstance(op, GroupedLinear)
                and (
                    target in (index, index - len(self))
                    if isinstance(target, int)
                    else target is op
                )
            ]
            if len(keys) != 1 and keywords:
                raise ValueError(
                    "op_kwargs: expected a GroupedLinear that is in this Sequential once, "
                    f"or its index, got {target!r}"
                )
            for keyword in keywords:
                if keyword not in ("output", "grad_input", "quantized_weight"):
                    raise ValueError(
                        "op_kwargs: expected output, grad_input or quantized_weight, "
                        f"got {keyword!r}"
                    )
            by_key.update(dict.fromkeys(keys, keywords))
        return by_key
