"""FP8 block scaling, from its definition. No code here is shared with the product."""

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

BLOCK_ROWS = {"fp8_1x128": 1, "fp8_128x128": 128}


def cast(values):
    """Saturating, which neither library does by itself."""
    codes = values.clamp(-448, 448).numpy().astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    return torch.from_numpy(codes).view(torch.float8_e4m3fn)


def blocks_of(x, format, power_of_two):
    """A matrix's E4M3 values, and its scales as [row blocks, column blocks]."""
    (rows, columns), height = x.shape, BLOCK_ROWS[format]
    padded = F.pad(x.float(), (0, -columns % 128, 0, -rows % height))
    blocks = padded.view(len(padded) // height, height, padded.shape[1] // 128, 128)
    amax = blocks.abs().nan_to_num(0.0, torch.inf).amax(dim=(1, 3), keepdim=True)
    multiplier = torch.where((amax == 0) | amax.isinf(), 1.0, torch.tensor(448.0) / amax)
    multiplier = multiplier.nan_to_num(posinf=torch.finfo(x.dtype).max)
    if power_of_two:
        multiplier = (multiplier.view(torch.int32) & 0x7F800000).view(torch.float32)
    scales = torch.where(amax.isinf(), torch.nan, 1 / multiplier)
    return cast(blocks * multiplier).view(padded.shape)[:rows, :columns], scales[:, 0, :, 0]


def stored(x, format, columnwise=False, power_of_two=True):
    """A matrix's data and scales, as they are laid out."""
    data, scales = blocks_of(x.T.contiguous() if columnwise else x, format, power_of_two)
    scales = scales.T if format == "fp8_1x128" else scales
    return data.contiguous(), F.pad(scales, (0, -scales.shape[1] % 4)).contiguous()


def rounded(x, format, power_of_two=True):
    """What a matrix becomes, in FP64."""
    data, scales = blocks_of(x.contiguous(), format, power_of_two)
    scales = scales.repeat_interleave(BLOCK_ROWS[format], 0).repeat_interleave(128, 1)
    return data.double() * scales[: len(x), : x.shape[1]].double()


class Product(torch.autograd.Function):
    """One expert's x @ w.T, on FP64 tensors that hold values of `dtype`."""

    @staticmethod
    def forward(ctx, x, w, dtype, power_of_two):
        ctx.lines = lambda matrix: rounded(matrix.to(dtype), "fp8_1x128", power_of_two)
        ctx.x, ctx.w = x, rounded(w.to(dtype), "fp8_128x128", power_of_two)
        return ctx.lines(x) @ ctx.w.T

    @staticmethod
    def backward(ctx, dy):
        return ctx.lines(dy) @ ctx.w, ctx.lines(dy.T) @ ctx.lines(ctx.x.T).T, None, None
