"""Activations, as values.

`interleave` says where gate and up lie among the rows of `w1` and the entries of `b1`. With None
the gate is the first half. With n they alternate in runs of n, gate first: 1 is the layout of
gpt-oss, and 32 that of Transformer Engine's fused MLP. n is 1, or a multiple of 8 that divides F.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

# The fields of a moefuse_activation.
Settings = tuple[int, int, float, float, float]


class Activation(ABC):
    """One of the values below."""

    inputs: ClassVar[int] = 2
    """Columns of FC1's output for each column of FC2's input."""

    @abstractmethod
    def _settings(self) -> Settings: ...


@dataclass(frozen=True)
class SwiGLU(Activation):
    """gate * sigmoid(gate) * up."""

    interleave: int | None = None

    def _settings(self) -> Settings:
        return 0, _run_length(self.interleave), 0.0, 0.0, 0.0


@dataclass(frozen=True)
class ClampedGeGLU(Activation):
    """a * sigmoid(alpha * a) * (clamp(up, -limit, limit) + offset), where a = min(gate, limit).

    The defaults are those of gpt-oss. At the limit itself the gradient passes.
    """

    limit: float = 7.0
    alpha: float = 1.702
    offset: float = 1.0
    interleave: int | None = None

    def _settings(self) -> Settings:
        for name, value in (("limit", self.limit), ("alpha", self.alpha), ("offset", self.offset)):
            # A tuple, as torch.compile cannot trace a union on PyTorch 2.10.
            if not isinstance(value, (int, float)):
                raise TypeError(f"activation: expected {name} to be a number, got {value!r}")
        return 1, _run_length(self.interleave), self.limit, self.alpha, self.offset


@dataclass(frozen=True)
class GeGLU(Activation):
    """gelu(gate) * up, with the tanh form of gelu."""

    interleave: int | None = None

    def _settings(self) -> Settings:
        return 2, _run_length(self.interleave), 0.0, 0.0, 0.0


@dataclass(frozen=True)
class ReLU2(Activation):
    """max(z, 0) ** 2. It has no gate, so `w1` is [E, F, H]."""

    inputs: ClassVar[int] = 1

    def _settings(self) -> Settings:
        return 3, 0, 0.0, 0.0, 0.0


def check_activation(activation: object) -> None:
    if not isinstance(activation, Activation):
        raise TypeError(
            f"activation: expected SwiGLU(), ClampedGeGLU(), GeGLU() or ReLU2(), got {activation!r}"
        )


def _run_length(interleave: int | None) -> int:
    if interleave is None:
        return 0
    if not isinstance(interleave, int):
        raise TypeError(f"activation: expected interleave to be an int or None, got {interleave!r}")
    if not 0 < interleave < 2**31:
        raise ValueError(f"activation: expected an interleave from 1 to F, got {interleave}")
    return interleave
