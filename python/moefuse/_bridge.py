"""From PyTorch tensors to the library's views and workspaces."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

from moefuse import _library

Struct = TypeVar("Struct", bound=ctypes.Structure)
NamedTensors = Mapping[str, torch.Tensor | None]

_DTYPES = {
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.float32: 3,
    torch.float64: 4,
    torch.int32: 5,
    torch.int64: 6,
}
_VECTOR_BYTES = 16
_VECTOR_ELEMENTS = 8
_ABSENT = _library.Tensor()


def view(name: str, tensor: torch.Tensor | None) -> _library.Tensor:
    """The tensor as the library sees it. The caller keeps the tensor alive."""
    if tensor is None:
        return _ABSENT
    if tensor.dtype not in _DTYPES:
        expected = "int32 or int64" if name == "counts" else "a floating type of 16 bits or more"
        raise TypeError(f"{name}: expected {expected}, got {tensor.dtype}")
    return _library.Tensor(
        tensor.data_ptr(),
        _DTYPES[tensor.dtype],
        tensor.get_device(),
        tensor.ndim,
        tuple(tensor.shape)[: _library.MAX_RANK],
        tensor.stride()[: _library.MAX_RANK],
    )


def views(struct: type[Struct], tensors: NamedTensors) -> Struct:
    return struct(**{name: view(name, tensor) for name, tensor in tensors.items()})


def _is_transposed(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 3 and tensor.stride(2) != 1 and tensor.stride(1) == 1


def _is_readable(tensor: torch.Tensor) -> bool:
    """Whether the strides and the address are as moefuse_tensor demands."""
    if tensor.ndim < 2:
        return True
    stored = tensor.mT if _is_transposed(tensor) else tensor
    *outer_sizes, width = stored.shape
    *outer_strides, inner_stride = stored.stride()
    return (
        inner_stride == 1
        and stored.data_ptr() % _VECTOR_BYTES == 0
        and all(
            size <= 1 or (stride >= width and stride % _VECTOR_ELEMENTS == 0)
            for size, stride in zip(outer_sizes, outer_strides, strict=True)
        )
    )


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if the kernels can read it in place, and otherwise a copy."""
    return tensor if _is_readable(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def readable_inputs(
    struct: type[Struct], tensors: NamedTensors, validate: Callable[[Struct], object]
) -> NamedTensors:
    """readable() for a layer's inputs. Bad input is refused before anything is copied for it."""
    awkward = {name: t for name, t in tensors.items() if t is not None and not _is_readable(t)}
    if not awkward:
        return tensors

    as_if_copied = views(struct, tensors)
    for name, tensor in awkward.items():
        copy = getattr(as_if_copied, name)
        copy.data = _VECTOR_BYTES  # any aligned address: validation reads no matrix
        copy.strides = torch.empty(tensor.shape, device="meta").stride()[: _library.MAX_RANK]
    validate(as_if_copied)
    return {**tensors, **{name: readable(tensor) for name, tensor in awkward.items()}}


def empty_gradients(inputs: NamedTensors, wanted: Sequence[bool]) -> dict[str, torch.Tensor]:
    """Buffers for the wanted gradients. A transposed weight's is transposed too."""
    return {
        name: tensor.new_empty(tensor.mT.shape).mT
        if _is_transposed(tensor)
        else tensor.new_empty(tensor.shape)
        for (name, tensor), is_wanted in zip(inputs.items(), wanted, strict=True)
        if is_wanted and tensor is not None
    }


def workspace_bytes(query: Callable[..., int], *arguments: ctypes.Structure) -> int:
    """Runs one of the library's workspace queries, which also validate."""
    size = ctypes.c_size_t()
    _library.check(query(*arguments, size))
    return size.value


def run(
    entry: Callable[..., int], x: torch.Tensor, size: int, *arguments: ctypes.Structure
) -> None:
    """Runs a pass on the device of x, in PyTorch's stream or on its number of threads."""
    workspace = x.new_empty(size, dtype=torch.uint8)
    stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else None
    context = _library.Context(workspace.data_ptr(), size, stream, torch.get_num_threads())
    _library.check(entry(*arguments, context))
