"""The layers in FP64, one expert at a time. No code here is shared with the product."""

import torch

import moefuse


class Round(torch.autograd.Function):
    """Rounds a value to one type and its gradient to another."""

    @staticmethod
    def forward(ctx, value, value_type, gradient_type):
        ctx.gradient_type = gradient_type
        return value.to(value_type).to(torch.float64, copy=True)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.gradient_type).double(), None, None


def plain_product(rows, weight):
    return rows @ weight.T


def linear(x, w, counts, bias=None, bias_scale=None, product=plain_product):
    *pieces, spare = x.split([*counts, len(x) - sum(counts)])
    y = torch.cat([product(rows, weight) for rows, weight in zip(pieces, w.unbind(), strict=True)])
    if bias is not None:
        scale = 1 if bias_scale is None else bias_scale[: len(y), None]
        y = y + scale * bias.repeat_interleave(torch.tensor(counts), dim=0)
    return torch.cat([y, y.new_zeros(len(spare), y.shape[1])])


def activate(z, activation):
    if isinstance(activation, moefuse.ReLU2):
        return z.relu().square()
    width = z.shape[1] // 2
    run = activation.interleave or width
    gate, up = (part.flatten(1) for part in z.unflatten(1, (width // run, 2, run)).unbind(2))
    if isinstance(activation, moefuse.SwiGLU):
        return gate * gate.sigmoid() * up
    if isinstance(activation, moefuse.GeGLU):
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    # Not torch.clamp, whose gradient at the limit itself depends on PyTorch's version.
    gate = torch.where(gate > activation.limit, activation.limit, gate)
    up = torch.where(up.abs() > activation.limit, activation.limit * up.detach().sign(), up)
    return gate * (activation.alpha * gate).sigmoid() * (up + activation.offset)


def mlp(
    x,
    w1,
    w2,
    counts,
    probs=None,
    *,
    b1=None,
    b2=None,
    bias_scale=None,
    activation,
    z_type,
    other_type,
    product=plain_product,
    w1_parts=1,
):
    """z is rounded to `z_type`, since a clamp's gradient jumps and must be judged at the same z.
    h, and the gradients of z and h, are rounded to `other_type`."""

    def by_parts(rows, weight):
        return torch.cat([product(rows, part) for part in weight.chunk(w1_parts)], dim=1)

    z = Round.apply(linear(x, w1, counts, b1, product=by_parts), z_type, other_type)
    h = activate(z, activation) * (1 if probs is None else probs[:, None])
    return linear(Round.apply(h, other_type, other_type), w2, counts, b2, bias_scale, product)
