"""The expert MLP of mixture-of-experts models, fused, for any counts, deterministic."""

from moefuse import _library
from moefuse.activations import ClampedGeGLU, SwiGLU
from moefuse.devices import DeviceReport, describe_device
from moefuse.functional import grouped_linear, grouped_mlp

__version__: str = _library.library.moefuse_version().decode()

__all__ = [
    "ClampedGeGLU",
    "DeviceReport",
    "SwiGLU",
    "describe_device",
    "grouped_linear",
    "grouped_mlp",
]
