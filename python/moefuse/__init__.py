"""The expert MLP of mixture-of-experts models, fused, for any counts, deterministic."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from moefuse import _library
from moefuse.activations import ClampedGeGLU, GeGLU, ReLU2, SwiGLU
from moefuse.devices import DeviceReport, describe_device
from moefuse.functional import GateUp, grouped_linear, grouped_mlp

__version__: str = _library.library.moefuse_version().decode()

__all__ = [
    "ClampedGeGLU",
    "DeviceReport",
    "GateUp",
    "GeGLU",
    "ReLU2",
    "SwiGLU",
    "describe_device",
    "grouped_linear",
    "grouped_mlp",
    "ops",
]

if TYPE_CHECKING:
    from moefuse import ops
else:

    def __getattr__(name: str) -> ModuleType:
        """Imports `ops` on first use. It loads PyTorch's compiler, which takes over a second."""
        if name == "ops":
            return importlib.import_module("moefuse.ops")
        raise AttributeError(f"module 'moefuse' has no attribute {name!r}")
