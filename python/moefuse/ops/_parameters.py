"""A grouped linear's parameters: packed as `weight` and `bias`, or discrete as `weight0`, ..."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from moefuse.ops._operation import Operation

Device = torch.device | str | int | None

# The library's limits, which it would otherwise report only after the parameters were made.
_WIDTHS = range(8, 2**20 + 1, 8)
_SIZES = {"num_groups": range(1, 4097), "in_features": _WIDTHS, "out_features": _WIDTHS}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _default_device() -> torch.device:
    """As in Transformer Engine, a GPU unless PyTorch was given another default than the CPU."""
    device = torch.get_default_device()
    return torch.device("cuda") if device.type == "cpu" and torch.cuda.is_available() else device


def _discrete_names(kind: str, count: int) -> tuple[str, ...]:
    return tuple(f"{kind}{index}" for index in range(count))


class GroupedParameters(Operation):
    def __init__(
        self,
        shape: tuple[int, int, int],
        *,
        bias: bool,
        device: Device,
        dtype: torch.dtype | None,
        rng_state_tracker_function: Callable[[], Any] | None,
        single_grouped_weight: bool,
        single_grouped_bias: bool,
    ) -> None:
        super().__init__()
        self.num_groups, self.out_features, self.in_features = shape
        for name, allowed in _SIZES.items():
            if not isinstance(size := getattr(self, name), Integral):
                raise TypeError(f"{name}: expected an int, got {size!r}")
            if size not in allowed:
                multiple = f"a multiple of {allowed.step} from " if allowed.step > 1 else ""
                raise ValueError(
                    f"{name}: expected {multiple}{allowed[0]} to {allowed[-1]}, got {size}"
                )
        dtype = dtype or torch.get_default_dtype()
        if dtype not in _DTYPES:
            raise ValueError(f"dtype: expected float32, bfloat16 or float16, got {dtype}")
        device = _default_device() if device is None else torch.device(device)

        self.single_grouped_weight = single_grouped_weight
        self.single_grouped_bias = single_grouped_bias
        self._rng_state_tracker_function = rng_state_tracker_function

        def register(kind: str, shape: Sequence[int], packed: bool, exists: bool) -> Sequence[str]:
            names = (kind,) if packed else _discrete_names(kind, self.num_groups)
            for name in names:
                values = torch.empty(shape if packed else shape[1:], device=device, dtype=dtype)
                self.register_parameter(name, nn.Parameter(values) if exists else None)
            return names

        self._weight_names = register("weight", shape, single_grouped_weight, exists=True)
        self._bias_names = register("bias", shape[:2], single_grouped_bias, exists=bias)
        if device.type != "meta":
            self.reset_parameters()

    @property
    def has_bias(self) -> bool:
        return self._parameters.get(self._bias_names[0], True) is not None

    def _lookup(self, names: Sequence[str]) -> list[Any]:
        # Wrappers may replace a parameter with an attribute, but getattr alone is slow on a Module.
        known = self._parameters
        try:
            return [known[name] for name in names]
        except KeyError:
            return [getattr(self, name) for name in names]

    def _weights(self) -> list[Tensor]:
        return self._lookup(self._weight_names)

    def _biases(self) -> list[Tensor]:
        return self._lookup(self._bias_names) if self.has_bias else []

    def reset_parameters(self) -> None:
        """Weights become uniform within 1 / sqrt(in_features), and biases zero. Parameters on the
        meta device first move to the default one."""
        self._initialise(self._weights(), self._biases(), _default_device())

    @torch.compiler.disable(reason="parameters on the meta device are made on the first call")  # type: ignore[untyped-decorator]
    def _materialise(self, device: torch.device) -> None:
        weights = [weight for weight in self._weights() if weight.is_meta]
        self._initialise(weights, [bias for bias in self._biases() if bias.is_meta], device)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _initialise(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor], device: torch.device
    ) -> None:
        for parameter in (*weights, *biases):
            if parameter.is_meta and device.type != "meta":
                # A swap keeps the object that an optimizer may hold, and what was set on it.
                real = nn.Parameter(
                    torch.empty_like(parameter, device=device), parameter.requires_grad
                )
                vars(real).update(vars(parameter))
                torch.utils.swap_tensors(parameter, real)

        for weight in weights:
            for matrix in weight.unbind() if weight.ndim == 3 else [weight]:
                self._draw(matrix)
        for bias in biases:
            bias.zero_()

    def _draw(self, matrix: Tensor) -> None:
        """Gives one expert's weight its first values."""
        bound = 1 / math.sqrt(self.in_features)
        tracker = self._rng_state_tracker_function
        with nullcontext() if tracker is None else tracker().fork():
            matrix.uniform_(-bound, bound)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **keywords: Any
    ) -> None:
        """Takes either layout. What does not fit stays as it is, for PyTorch to report."""
        layouts = {"weight": self.single_grouped_weight}
        if self.has_bias:
            layouts["bias"] = self.single_grouped_bias
        for kind, packed in layouts.items():
            whole = prefix + kind
            parts = _discrete_names(whole, self.num_groups)
            if packed and whole not in state_dict and all(key in state_dict for key in parts):
                state_dict[whole] = torch.stack([state_dict.pop(key) for key in parts])
            elif not packed and whole in state_dict and parts[0] not in state_dict:
                matrices = state_dict.pop(whole).unbind()
                state_dict.update(zip(_discrete_names(whole, len(matrices)), matrices, strict=True))
        super()._load_from_state_dict(state_dict, prefix, *arguments, **keywords)
