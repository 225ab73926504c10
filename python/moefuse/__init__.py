"""The expert MLP of mixture-of-experts models, fused, for any counts, deterministic."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from moefuse import _library
from moefuse.activations import ClampedGeGLU, GeGLU, ReLU2, SwiGLU
from moefuse.blackwell import pack_weights, to_mxfp8
from moefuse.devices import DeviceReport, describe_device, force_portable_kernels, reserve_sms
from moefuse.functional import GateUp, describe_moe, grouped_linear, grouped_mlp, moe
from moefuse.mixture import MoE, MoEOutput
from moefuse.quantized import QuantizedTensor, WeightCopies, quantize
from moefuse.recipes import MXFP8, NVFP4, FP8Block, autocast

__version__: str = _library.library.moefuse_version().decode()

__all__ = [
    "MXFP8",
    "NVFP4",
    "ClampedGeGLU",
    "DeviceReport",
    "FP8Block",
    "GateUp",
    "GeGLU",
    "MoE",
    "MoEOutput",
    "QuantizedTensor",
    "ReLU2",
    "SwiGLU",
    "WeightCopies",
    "autocast",
    "describe_device",
    "describe_moe",
    "distributed",
    "force_portable_kernels",
    "grouped_linear",
    "grouped_mlp",
    "moe",
    "ops",
    "pack_weights",
    "quantize",
    "reserve_sms",
    "to_mxfp8",
]

if TYPE_CHECKING:
    from moefuse import distributed, ops
else:

    def __getattr__(name: str) -> ModuleType:
        """Imports two modules on first use. They load PyTorch's compiler, which takes a second."""
        if name in ("distributed", "ops"):
            return importlib.import_module(f"moefuse.{name}")
        raise AttributeError(f"module 'moefuse' has no attribute {name!r}")
