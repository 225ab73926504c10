"""MXFP8 and NVFP4, from their definitions. No code here is shared with the product."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

import moefuse

BLOCKS = {"mxfp8": (1, 32), "nvfp4": (1, 16), "nvfp4_16x16": (16, 16)}
LARGEST_FLOAT = torch.finfo(torch.float32).max
HADAMARD = torch.tensor(
    [[(-1) ** ((0xD7E8 >> i & 1) + (i & j).bit_count()) / 4 for j in range(16)] for i in range(16)],
    dtype=torch.float64,
)


def cast(values, largest, dtype):
    """The codes and their values. It saturates, which ml_dtypes does not."""
    rounded = values.clamp(-largest, largest).numpy().astype(dtype)
    return torch.from_numpy(rounded.view(np.uint8)), torch.from_numpy(rounded.astype(np.float64))


def padded(matrix, rows, columns):
    return F.pad(matrix, (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows))


class Lines(NamedTuple):
    """A matrix whose blocks run along its rows, which are completed to whole ones."""

    codes: torch.Tensor
    scales: torch.Tensor  # bytes, [rows, blocks]
    values: torch.Tensor  # FP64
    amax: torch.Tensor


def lines_of(x, format, hadamard=False):
    height, size = BLOCKS[format]
    rows, x = len(x), padded(x.float(), height, size)
    if hadamard:
        x = (x.double().unflatten(1, (-1, 16)) @ HADAMARD).flatten(1).float().bfloat16().float()
    blocks = x.view(len(x) // height, height, x.shape[1] // size, size)
    amax = blocks.abs().amax(dim=(1, 3), keepdim=True)
    whole = F.pad(amax.flatten(), (0, 1)).max()
    if format == "mxfp8":
        exponents = (amax * torch.tensor(1 / 448)).double().log2().ceil().clamp_min(-127)
        scales, steps = (exponents + 127).to(torch.uint8), 2**exponents
        codes, values = cast((blocks / steps).float(), 448, ml_dtypes.float8_e4m3fn)
    else:
        to_range = (
            (torch.tensor(2688.0) / whole).clamp_max(LARGEST_FLOAT) if whole else torch.tensor(1.0)
        )
        scales, steps = cast(amax * (to_range * torch.tensor(1 / 6)), 448, ml_dtypes.float8_e4m3fn)
        multipliers = (1 / (steps.float() * (1 / to_range))).clamp_max(LARGEST_FLOAT)
        codes, values = cast(blocks * multipliers, 6, ml_dtypes.float4_e2m1fn)
        steps = steps * whole.double() / 2688
    scales = scales[:, 0, :, 0].repeat_interleave(height, 0)
    return Lines(
        codes.view(x.shape)[:rows], scales[:rows], (values * steps).view(x.shape)[:rows], whole
    )


def stored(x, format, columnwise=False, hadamard=False):
    """A matrix's data, scales and amax, as they are laid out."""
    codes, scales, _, amax = lines_of(x.T if columnwise else x, format, hadamard)
    scales = padded(scales, 128, 4)
    if format != "mxfp8":
        return codes[:, ::2] | codes[:, 1::2] << 4, scales, amax
    return (codes.T[: len(x)], scales.T, amax) if columnwise else (codes, scales, amax)


def swizzle(scales):
    """[lines, blocks], as the flat array that the tensor cores read."""
    scales = padded(scales, 128, 4)
    r, c = torch.meshgrid(*map(torch.arange, scales.shape), indexing="ij")
    atoms = r // 128 * (scales.shape[1] // 4) + c // 4
    result = torch.empty(scales.numel(), dtype=torch.uint8)
    result[512 * atoms + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = scales
    return result


class Product(torch.autograd.Function):
    """One expert's x @ w.T, on FP64 tensors that hold values of `dtype`. It rounds to nearest."""

    @staticmethod
    def forward(ctx, x, w, dtype, recipe):
        is_mxfp8 = isinstance(recipe, moefuse.MXFP8)
        rows, weights = ("mxfp8", "mxfp8") if is_mxfp8 else ("nvfp4", "nvfp4_16x16")
        hadamard = not is_mxfp8 and recipe.hadamard
        ctx.rows = lambda matrix: lines_of(matrix.to(dtype), rows).values
        ctx.columns = lambda matrix: lines_of(matrix.to(dtype).T, rows, hadamard).values
        ctx.weights = lambda matrix: lines_of(matrix.to(dtype), weights).values
        ctx.x, ctx.w = x, w
        return ctx.rows(x) @ ctx.weights(w).T

    @staticmethod
    def backward(ctx, dy):
        dx = ctx.rows(dy) @ ctx.weights(ctx.w.T).T
        return dx, ctx.columns(dy) @ ctx.columns(ctx.x).T, None, None
