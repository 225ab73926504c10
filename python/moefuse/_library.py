"""The C interface of moefuse/moefuse.h, through ctypes.

Its structs travel as bytes, which `pack` makes from their fields: see src/python/pack.cpp.
"""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, py_object
from importlib.resources import files
from itertools import product
from struct import Struct
from typing import NamedTuple

import torch  # loaded first, so that the library shares its OpenMP threads

CPU = -1
MAX_RANK = 3
BLOCK_BYTES = 16896
NVFP4_BLOCK_BYTES = 9216

TENSOR = Struct("Piiq3q3qP")  # data, dtype, device, rank, shape, strides, experts
CONTEXT = Struct("PNPi4x")
ACTIVATION = Struct("iifff4x")  # with the padding that follows it in a layer
GRADIENT_SETTINGS = Struct("5i4x")  # accumulate, and a recipe
RECIPE = Struct("iiii")  # kind, fp32_scales, no_hadamard, no_stochastic_rounding
# format, columnwise, fp32_scales, hadamard, swizzled, transposed
QUANTIZATION_SETTINGS = Struct("6i")
CONVERSION_SETTINGS = Struct("qqqii")  # matrices, rows, columns, format, columnwise
PACKING_SETTINGS = Struct("iii4x")  # format, columnwise, swizzled
SLOT_CAPACITY = Struct("q")
EXCHANGE_SETTINGS = Struct("4i")  # top_k, experts, ranks, capacity

NO_RECIPE, FP8_BLOCK, MXFP8, NVFP4 = range(4)


class Recipe(NamedTuple):
    kind: int
    fp32_scales: bool = False
    no_hadamard: bool = False
    no_stochastic_rounding: bool = False


# Operators take an index into these.
RECIPES = (
    Recipe(NO_RECIPE),
    Recipe(FP8_BLOCK),
    Recipe(FP8_BLOCK, fp32_scales=True),
    Recipe(MXFP8),
    *(Recipe(NVFP4, False, *switches) for switches in product((False, True), repeat=2)),
)
PACKED_RECIPES = tuple(RECIPE.pack(*recipe) for recipe in RECIPES)

# The fields of the structs that are made of those. All are tensors but these:
_OTHER_FIELDS = {
    "activation": ACTIVATION,
    "gradient_settings": GRADIENT_SETTINGS,
    "recipe": RECIPE,
    "slot_capacity": SLOT_CAPACITY,
    "settings": QUANTIZATION_SETTINGS,
}
LINEAR = (
    *("x", "w", "counts", "bias", "bias_scale"),
    *("recipe", "w_scales", "x_blocks", "w_amax", "random_key"),
)
LINEAR_GRADIENTS = ("x", "w", "bias", "bias_scale", "dy_blocks")
WEIGHT_GRADIENT = ("x", "dy", "counts", "dw", "gradient_settings")
SCALED_ACTIVATION = ("x", "probs", "activation")
SCALED_ACTIVATION_GRADIENTS = ("x", "probs")
MLP = (
    *("x", "w1", "w2", "counts", "probs", "b1", "b2", "bias_scale", "activation", "w1_up"),
    *("recipe", "w1_scales", "w1_up_scales", "w2_scales", "x_blocks"),
    *("w1_amax", "w2_amax", "random_key"),
)
MOE = (*MLP, "expert_ids", "slot_capacity")
MLP_GRADIENTS = ("x", "w1", "w2", "probs", "b1", "b2", "bias_scale", "w1_up", "z", "h", "dy_blocks")
QUANTIZATION = ("x", "counts", "data", "scales", "settings", "amax", "random_key")


class DeviceReport(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("kernels", c_char_p), ("reason", c_char_p))


def _size_of(fields: tuple[str, ...]) -> int:
    return sum(_OTHER_FIELDS.get(field, TENSOR).size for field in fields)


_SIZES = {
    "tensor": TENSOR.size,
    "context": CONTEXT.size,
    "linear": _size_of(LINEAR),
    "linear_gradients": _size_of(LINEAR_GRADIENTS),
    "weight_gradient": _size_of(WEIGHT_GRADIENT),
    "scaled_activation": _size_of(SCALED_ACTIVATION),
    "scaled_activation_gradients": _size_of(SCALED_ACTIVATION_GRADIENTS),
    "mlp": _size_of(MLP),
    "mlp_gradients": _size_of(MLP_GRADIENTS),
    "moe": _size_of(MOE),
    "exchange": 3 * TENSOR.size + EXCHANGE_SETTINGS.size,
    "quantization": _size_of(QUANTIZATION),
    "scale_conversion": 3 * TENSOR.size + CONVERSION_SETTINGS.size,
    "weight_packing": 4 * TENSOR.size + PACKING_SETTINGS.size,
    "device_report": ctypes.sizeof(DeviceReport),
}

# By moefuse_status.
_EXCEPTIONS: dict[int, type[Exception]] = {
    1: ValueError,
    2: TypeError,
    3: ValueError,
    5: MemoryError,
}


def _load() -> ctypes.CDLL:
    """The entries of the layers take only pointers, which ctypes passes with no declaration."""
    path = files("moefuse") / "lib" / "libmoefuse.so"
    loaded = ctypes.CDLL(str(path))

    loaded.moefuse_last_error.restype = c_char_p
    loaded.moefuse_version.restype = c_char_p
    loaded.moefuse_struct_size.restype = c_size_t
    loaded.moefuse_describe_device.argtypes = (c_int32, POINTER(DeviceReport))
    loaded.moefuse_reserve_sms.argtypes = (c_int64, POINTER(c_int64))
    for name, size in _SIZES.items():
        if loaded.moefuse_struct_size(f"moefuse_{name}".encode()) != size:
            raise ImportError(f"{path} has another moefuse_{name}: reinstall moefuse")
    return loaded


def _load_pack() -> Callable[..., bytes]:
    make = ctypes.PyDLL(str(files("moefuse") / "lib" / "libmoefuse_python.so")).moefuse_make_pack
    make.restype = py_object
    return make(py_object(torch.Tensor.__dlpack_c_exchange_api__))  # type: ignore[no-any-return]


library = _load()
pack = _load_pack()


def check(status: int) -> None:
    """Raises the failure that an entry returned, with the library's message."""
    if status != 0:
        raise _EXCEPTIONS.get(status, RuntimeError)(library.moefuse_last_error().decode())
