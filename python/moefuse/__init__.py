"""The expert MLP of mixture-of-experts models, fused, for any counts, deterministic."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from moefuse import _library
from moefuse.activations import ClampedGeGLU, GeGLU, ReLU2, SwiGLU
from moefuse.devices import DeviceReport, describe_device
from moefuse.functional import GateUp, grouped_linear, grouped_mlp
from moefuse.quantized import QuantizedTensor, quantize
from moefuse.recipes import FP8Block, autocast

__version__: str = _library.library.moefuse_version().decode()

__all__ = [
    "ClampedGeGLU",
    "DeviceReport",
    "FP8Block",
    "GateUp",
    "GeGLU",
    "QuantizedTensor",
    "ReLU2",
    "SwiGLU",
    "autocast",
    "describe_device",
    "grouped_linear",
    "grouped_mlp",
    "ops",
    "quantize",
]

if TYPE_CHECKING:
    from moefuse import ops
else:

    def __getattr__(name: str) -> ModuleType:
        """Imports `ops` on first use. It loads PyTorch's compiler, which takes over a second."""
        if name == "ops":
            return importlib.import_module("moefuse.ops")
        raise AttributeError(f"module 'moefuse' has no attribute {name!r}")
