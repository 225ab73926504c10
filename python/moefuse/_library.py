"""The C interface of moefuse/moefuse.h, through ctypes."""

import ctypes
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from importlib.resources import files

import torch  # noqa: F401  # loaded first, so that the library shares its OpenMP threads

CPU = -1
MAX_RANK = 3


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("device", c_int32),
        ("rank", c_int64),
        ("shape", c_int64 * MAX_RANK),
        ("strides", c_int64 * MAX_RANK),
    )


def _tensors(*names: str) -> tuple[tuple[str, type[Tensor]], ...]:
    return tuple((name, Tensor) for name in names)


class Context(ctypes.Structure):
    _fields_ = (
        ("workspace", c_void_p),
        ("workspace_bytes", c_size_t),
        ("stream", c_void_p),
        ("threads", c_int32),
    )


class Linear(ctypes.Structure):
    _fields_ = _tensors("x", "w", "counts", "bias", "bias_scale")


class LinearGradients(ctypes.Structure):
    _fields_ = _tensors("x", "w", "bias", "bias_scale")


class Activation(ctypes.Structure):
    _fields_ = (
        ("kind", c_int32),
        ("interleave", c_int32),
        ("limit", c_float),
        ("alpha", c_float),
        ("offset", c_float),
    )


class Mlp(ctypes.Structure):
    _fields_ = (
        *_tensors("x", "w1", "w2", "counts", "probs", "b1", "b2", "bias_scale"),
        ("activation", Activation),
    )


class MlpGradients(ctypes.Structure):
    _fields_ = _tensors("x", "w1", "w2", "probs", "b1", "b2", "bias_scale")


class DeviceReport(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("kernels", c_char_p), ("reason", c_char_p))


_STRUCTS: dict[bytes, type[ctypes.Structure]] = {
    b"moefuse_tensor": Tensor,
    b"moefuse_context": Context,
    b"moefuse_linear": Linear,
    b"moefuse_linear_gradients": LinearGradients,
    b"moefuse_activation": Activation,
    b"moefuse_mlp": Mlp,
    b"moefuse_mlp_gradients": MlpGradients,
    b"moefuse_device_report": DeviceReport,
}

# The entries of the layers, which take only pointers: to these types.
_ENTRIES: dict[str, tuple[type, ...]] = {
    "moefuse_linear_workspace": (Linear, c_size_t),
    "moefuse_linear_forward": (Linear, Tensor, Context),
    "moefuse_linear_backward": (Linear, Tensor, LinearGradients, Context),
    "moefuse_mlp_forward_workspace": (Mlp, c_size_t),
    "moefuse_mlp_forward": (Mlp, Tensor, Tensor, Context),
    "moefuse_mlp_backward_workspace": (Mlp, MlpGradients, c_size_t),
    "moefuse_mlp_backward": (Mlp, Tensor, Tensor, MlpGradients, Context),
}

# By moefuse_status.
_EXCEPTIONS: dict[int, type[Exception]] = {
    1: ValueError,
    2: TypeError,
    3: ValueError,
    5: MemoryError,
}


def _load() -> ctypes.CDLL:
    path = files("moefuse") / "lib" / "libmoefuse.so"
    loaded = ctypes.CDLL(str(path))

    loaded.moefuse_last_error.restype = c_char_p
    loaded.moefuse_version.restype = c_char_p
    loaded.moefuse_struct_size.restype = c_size_t
    loaded.moefuse_describe_device.argtypes = (c_int32, POINTER(DeviceReport))
    for entry, pointees in _ENTRIES.items():
        getattr(loaded, entry).argtypes = [POINTER(pointee) for pointee in pointees]
    for name, struct in _STRUCTS.items():
        if loaded.moefuse_struct_size(name) != ctypes.sizeof(struct):
            raise ImportError(f"{path} has another {name.decode()}: reinstall moefuse")
    return loaded


library = _load()


def check(status: int) -> None:
    """Raises the failure that an entry returned, with the library's message."""
    if status != 0:
        raise _EXCEPTIONS.get(status, RuntimeError)(library.moefuse_last_error().decode())
