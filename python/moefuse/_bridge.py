"""From PyTorch tensors to the library's structs and workspaces.

Every call of a layer passes through here. So tensors are first offered to the library as they are,
and looked at more closely only if it refuses them.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse import _inputs, _layouts, _library
from moefuse._layouts import Weights
from moefuse._library import MAX_RANK, TENSOR, pack

Entry = Callable[..., int]
Operand = Tensor | Weights | bytes | None
"""A field of a layer. Bytes are one that is no tensor, already packed."""

_DTYPES = {
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.float32: 3,
    torch.float64: 4,
    torch.int32: 5,
    torch.int64: 6,
    torch.float8_e4m3fn: 7,
    torch.uint8: 8,
}
_OF_ANY_STRIDES = ("expert_ids", "probs")


def device_number(device: torch.device) -> int:
    if device.type == "cpu":
        return _library.CPU
    if device.index is None and torch.cuda.is_available():
        return torch.cuda.current_device()
    return device.index or 0


def _dense(tensor: Tensor, transposed: bool) -> Tensor:
    return _layouts.contiguous(tensor.mT).mT if transposed else _layouts.contiguous(tensor)


def imagined(
    shape: Sequence[int], dtype: torch.dtype, device: int, transposed: bool = False
) -> bytes:
    """A dense tensor that does not exist, for a query: those read no matrix."""
    _require_known_dtype("x", dtype)
    strides = _dense(torch.empty(shape, device="meta"), transposed).stride()
    header = _layouts.VECTOR_BYTES, _DTYPES[dtype], device, len(shape)
    shape_field, strides_field = ((*values, 0, 0, 0)[:MAX_RANK] for values in (shape, strides))
    return TENSOR.pack(*header, *shape_field, *strides_field, 0)


class Layer:
    """A layer's C struct, validated, and what must stay alive for it.

    `query` is the library's check of that struct, and gives the size of its workspace.
    """

    __slots__ = ("copies", "operands", "struct", "workspace_bytes")

    def __init__(self, fields: Sequence[str], operands: Sequence[Operand], query: Entry) -> None:
        self.operands = operands  # some may have been made for this layer alone
        self.copies: dict[str, Any] = {}
        size = ctypes.c_size_t()
        try:
            self.struct = pack(*operands)
            accepted = query(self.struct, ctypes.byref(size)) == 0
        except (BufferError, RuntimeError):  # from pack, which names no argument
            accepted = False
        self.workspace_bytes = size.value
        if not accepted:
            named = dict(zip(fields, operands, strict=True))
            self.copies = _copy_awkward(named, query)
            self.struct = pack(*{**named, **self.copies}.values())
            self.workspace_bytes = workspace_bytes(query, self.struct)


def _copy_awkward(operands: Mapping[str, Any], query: Entry) -> dict[str, Any]:
    """Copies of what cannot be read in place. Bad input is refused before any is made."""
    tensors = {name: t for name, t in operands.items() if isinstance(t, Tensor)}
    weights = {name: w for name, w in operands.items() if isinstance(w, list)}
    for name, tensor in tensors.items():
        _require_known_dtype(name, tensor.dtype)
        _inputs.require_dense(name, tensor)
    for name, matrices in weights.items():
        _require_known_dtype(name, matrices[0].dtype)
        _require_alike(name, matrices)

    def stand_in(shape: Sequence[int], like: Tensor, transposed: bool = False) -> bytes:
        return imagined(shape, like.dtype, like.get_device(), transposed)

    awkward = {
        name: stand_in(tensor.shape, tensor)
        for name, tensor in tensors.items()
        if name not in _OF_ANY_STRIDES and not _layouts.is_readable(tensor)
    }
    gate_and_up = [*weights["w1"], *weights["w1_up"]] if "w1_up" in weights else []
    transposed = {}  # which the copy of quantized data must stay, as blocks may run along its rows
    for name, matrices in weights.items():
        together = gate_and_up if gate_and_up and name in ("w1", "w1_up") else matrices
        if not _layouts.are_readable(together):
            transposed[name] = all(m.itemsize == 1 and _layouts.is_transposed(m) for m in together)
            awkward[name] = stand_in(_layouts.packed_shape(matrices), matrices[0], transposed[name])

    workspace_bytes(query, pack(*{**operands, **awkward}.values()))
    return {
        name: _layouts.contiguous(tensors[name])
        if name in tensors
        else [_dense(matrix, transposed[name]) for matrix in weights[name]]
        for name in awkward
    }


def _require_known_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in _DTYPES:
        is_index = name in ("counts", "expert_ids")
        expected = "int32 or int64" if is_index else "a floating type of 16 bits or more"
        raise TypeError(f"{name}: expected {expected}, got {dtype}")


def _require_alike(name: str, matrices: Weights) -> None:
    first = matrices[0]
    for index, matrix in enumerate(matrices):
        _inputs.require_dense(f"{name}[{index}]", matrix)
        for error, what, expected, got in (
            (ValueError, "shape ", list(first.shape), list(matrix.shape)),
            (ValueError, "device ", first.device, matrix.device),
            (TypeError, "", first.dtype, matrix.dtype),
        ):
            if got != expected:
                raise error(f"{name}[{index}]: expected {what}{expected}, as {name}[0], got {got}")


def workspace_bytes(query: Entry, *structs: bytes) -> int:
    """Runs one of the library's workspace queries, which also validate."""
    size = ctypes.c_size_t()
    _library.check(query(*structs, ctypes.byref(size)))
    return size.value


def run(entry: Entry, x: Tensor, size: int, *structs: object) -> None:
    """Runs a pass on the device of x, in PyTorch's stream or on its number of threads."""
    workspace = x.new_empty(size, dtype=torch.uint8)
    if (device := x.get_device()) == _library.CPU:
        stream, threads = 0, torch.get_num_threads()
    else:  # torch.cuda.current_stream() gives the same, but takes as long as a kernel launch
        stream, threads = torch._C._cuda_getCurrentRawStream(device), 0
    context = _library.CONTEXT.pack(workspace.data_ptr(), size, stream, threads)
    _library.check(entry(*structs, context))
