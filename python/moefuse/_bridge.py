"""From PyTorch tensors to the library's structs and workspaces.

Every call of a layer passes through here. So tensors are first offered to the library as they are,
and looked at more closely only if it refuses them.
"""

import ctypes
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse import _layouts, _library
from moefuse._layouts import Weights
from moefuse._library import ABSENT, MAX_RANK, TENSORS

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
}


def device_number(device: torch.device) -> int:
    if device.type == "cpu":
        return _library.CPU
    if device.index is None and torch.cuda.is_available():
        return torch.cuda.current_device()
    return device.index or 0


def view(tensor: Tensor) -> bytes:
    """The tensor as the library sees it. The caller keeps the tensor alive."""
    rank = tensor.ndim
    return TENSORS[rank].pack(
        tensor.data_ptr(),
        _DTYPES[tensor.dtype],
        tensor.get_device(),
        rank,
        *tensor.shape,
        *tensor.stride(),
        0,
    )


def views(fields: Sequence[str], tensors: Mapping[str, Tensor]) -> bytes:
    return b"".join([view(tensors[field]) if field in tensors else ABSENT for field in fields])


def imagined(shape: Sequence[int], dtype: torch.dtype, device: int) -> bytes:
    """A contiguous tensor that does not exist, for a query: those read no matrix."""
    _require_known_dtype("x", dtype)
    strides = torch.empty(shape, device="meta").stride()
    header = _layouts.VECTOR_BYTES, _DTYPES[dtype], device, len(shape)
    return TENSORS[min(len(shape), MAX_RANK)].pack(
        *header, *shape[:MAX_RANK], *strides[:MAX_RANK], 0
    )


class _UnlikeMatricesError(LookupError):
    """Like an unknown dtype or rank, this is something that a moefuse_tensor cannot express."""


def _discrete_view(matrices: Weights, keep: list[object]) -> bytes:
    first = matrices[0]
    rows, columns = shape = first.shape
    if not _layouts.are_alike(matrices, shape):
        raise _UnlikeMatricesError
    table = array("Q", list(map(Tensor.data_ptr, matrices)))
    keep.append(table)
    address, experts = table.buffer_info()
    dtype, device = _DTYPES[first.dtype], first.get_device()
    return TENSORS[3].pack(0, dtype, device, 3, experts, rows, columns, 0, *first.stride(), address)


def _pack(operands: Sequence[Any], keep: list[object]) -> bytes:
    fields = []
    for operand in operands:
        if operand is None:
            fields.append(ABSENT)
        elif (kind := type(operand)) is bytes:
            fields.append(operand)
        elif kind is not list:
            fields.append(view(operand))
        elif operand[0].ndim == 2:
            fields.append(_discrete_view(operand, keep))
        else:
            fields.append(view(operand[0]))
    return b"".join(fields)


class Layer:
    """A layer's C struct, validated, and what must stay alive for it.

    `query` is the library's check of that struct, and gives the size of its workspace.
    """

    __slots__ = ("_keep", "copies", "struct", "workspace_bytes")

    def __init__(self, fields: Sequence[str], operands: Sequence[Operand], query: Entry) -> None:
        self._keep: list[object] = []
        self.copies: dict[str, Any] = {}
        size = ctypes.c_size_t()
        try:
            self.struct = _pack(operands, self._keep)
            accepted = query(self.struct, ctypes.byref(size)) == 0
        except LookupError:
            accepted = False
        self.workspace_bytes = size.value
        if not accepted:
            named = dict(zip(fields, operands, strict=True))
            self.copies = _copy_awkward(named, query)
            self.struct = _pack(list({**named, **self.copies}.values()), self._keep)
            self.workspace_bytes = workspace_bytes(query, self.struct)


def _copy_awkward(operands: Mapping[str, Any], query: Entry) -> dict[str, Any]:
    """Copies of what cannot be read in place. Bad input is refused before any is made."""
    tensors = {name: t for name, t in operands.items() if isinstance(t, Tensor)}
    weights = {name: w for name, w in operands.items() if isinstance(w, list)}
    for name, tensor in tensors.items():
        _require_known_dtype(name, tensor.dtype)
    for name, matrices in weights.items():
        _require_known_dtype(name, matrices[0].dtype)
        _require_alike(name, matrices)

    def stand_in(shape: Sequence[int], like: Tensor) -> bytes:
        return imagined(shape, like.dtype, like.get_device())

    awkward = {
        name: stand_in(tensor.shape, tensor)
        for name, tensor in tensors.items()
        if tensor.ndim > MAX_RANK or not _layouts.is_readable(tensor)
    }
    gate_and_up = [*weights["w1"], *weights["w1_up"]] if "w1_up" in weights else []
    for name, matrices in weights.items():
        together = gate_and_up if gate_and_up and name in ("w1", "w1_up") else matrices
        if matrices[0].ndim > MAX_RANK or not _layouts.are_readable(together):
            awkward[name] = stand_in(_layouts.packed_shape(matrices), matrices[0])

    keep: list[object] = []
    workspace_bytes(query, _pack(list({**operands, **awkward}.values()), keep))
    return {
        name: _layouts.contiguous(tensors[name])
        if name in tensors
        else [_layouts.contiguous(matrix) for matrix in weights[name]]
        for name in awkward
    }


def _require_known_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in _DTYPES:
        expected = "int32 or int64" if name == "counts" else "a floating type of 16 bits or more"
        raise TypeError(f"{name}: expected {expected}, got {dtype}")


def _require_alike(name: str, matrices: Weights) -> None:
    first = matrices[0]
    for index, matrix in enumerate(matrices):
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


def run(entry: Entry, x: Tensor, size: int, *structs: bytes) -> None:
    """Runs a pass on the device of x, in PyTorch's stream or on its number of threads."""
    workspace = x.new_empty(size, dtype=torch.uint8)
    if (device := x.get_device()) == _library.CPU:
        stream, threads = 0, torch.get_num_threads()
    else:  # torch.cuda.current_stream() gives the same, but takes as long as a kernel launch
        stream, threads = torch._C._cuda_getCurrentRawStream(device), 0
    context = _library.CONTEXT.pack(workspace.data_ptr(), size, stream, threads)
    _library.check(entry(*structs, context))
