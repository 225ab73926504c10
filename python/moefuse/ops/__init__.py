"""Modules with the arguments, call order and checkpoint keys of Transformer Engine's `ops`."""

from moefuse.ops._activations import ScaledClampedQGeGLU, ScaledSReLU, ScaledSwiGLU
from moefuse.ops._linear import GroupedLinear
from moefuse.ops._report import FusionReport, Stage
from moefuse.ops._sequential import Sequential

__all__ = [
    "FusionReport",
    "GroupedLinear",
    "ScaledClampedQGeGLU",
    "ScaledSReLU",
    "ScaledSwiGLU",
    "Sequential",
    "Stage",
]
