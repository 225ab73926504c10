"""Every way into the library, each as a function of a layer's packed tensors.

Gradients flow back to those tensors, so any test of a Problem can run by any route.
"""

from functools import partial

import torch

import moefuse
from moefuse import ops


def scattered(packed):
    """A copy of each matrix, with its strides, made out of order."""
    matrices = packed.unbind()
    order = [*range(1, len(matrices), 2), *range(0, len(matrices), 2)]
    copies = {expert: matrices[expert].clone() for expert in order}
    return [copies[expert] for expert in range(len(matrices))]


def functional(activation, *, arrange=lambda w: w, gate_up=False, **arguments):
    if activation is None:
        return moefuse.grouped_linear(**{**arguments, "w": arrange(arguments["w"])})
    w1, w2 = arguments.pop("w1"), arrange(arguments.pop("w2"))
    w1 = moefuse.GateUp(*map(arrange, w1.chunk(2, dim=1))) if gate_up else arrange(w1)
    return moefuse.grouped_mlp(**arguments, w1=w1, w2=w2, activation=activation)


def activation_op(activation):
    if isinstance(activation, moefuse.ReLU2):
        return ops.ScaledSReLU()
    if isinstance(activation, moefuse.SwiGLU):
        return ops.ScaledSwiGLU(activation.interleave)
    return ops.ScaledClampedQGeGLU(
        activation.interleave,
        limit=activation.limit,
        alpha=activation.alpha,
        glu_linear_offset=activation.offset,
    )


def linear_op(w, bias, wrap, *, packed=False, **options):
    """Built as Megatron-Core does: on the meta device, and then given its tensors."""
    experts, outputs, inputs = w.shape
    op = ops.GroupedLinear(
        experts,
        inputs,
        outputs,
        bias=bias is not None,
        device="meta",
        single_grouped_weight=packed,
        single_grouped_bias=packed,
        **options,
    )
    for kind, whole in (("weight", w), ("bias", bias)):
        parts = (
            {} if whole is None else {"": whole} if packed else dict(enumerate(scattered(whole)))
        )
        for suffix, part in parts.items():
            delattr(op, f"{kind}{suffix}")
            setattr(op, f"{kind}{suffix}", wrap(part, kind))
    return op


def chain(activation, tensors, counts, wrap, **options):
    """The ops of a layer, each with its extra inputs."""
    scales = [tensors["bias_scale"]] if "bias_scale" in tensors else []
    last = partial(linear_op, wrap=wrap, scale_bias=bool(scales), **options)
    if activation is None:
        return [(last(tensors["w"], tensors.get("bias")), [counts, *scales])]
    x = tensors["x"]
    return [
        (linear_op(tensors["w1"], tensors.get("b1"), wrap, **options), [counts]),
        (activation_op(activation), [tensors.get("probs", x.new_ones(x.shape[:-1]))]),
        (last(tensors["w2"], tensors.get("b2")), [counts, *scales]),
    ]


def run_chain(links, x, *, fused=True, **keywords):
    if fused:
        extra_inputs = [extra for _, extras in links for extra in extras]
        return ops.Sequential(*(op for op, _ in links))(x, *extra_inputs, **keywords)
    for op, extras in links:
        x = op(x, *extras)
    return x


def through_ops(activation, counts, *, packed=False, fused=True, **tensors):
    links = chain(activation, tensors, counts, lambda part, _: part, packed=packed)
    return run_chain(links, tensors["x"], fused=fused)


class FromMainGrad(torch.autograd.Function):
    """The identity on a weight, whose gradient is then read from a float32 buffer."""

    @staticmethod
    def forward(ctx, weight, main_grad, compute_type):
        ctx.main_grad, ctx.compute_type = main_grad, compute_type
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx, placeholder):
        gradient = ctx.main_grad.to(ctx.compute_type, copy=True)
        ctx.main_grad.zero_()
        return gradient, None, None


def through_main_grad(activation, counts, **tensors):
    def wrap(part, kind):
        if kind == "bias":
            return part
        main_grad = torch.zeros_like(part, dtype=torch.float32)
        device = part.device.type
        autocasting = torch.is_autocast_enabled(device)
        compute_type = torch.get_autocast_dtype(device) if autocasting else part.dtype
        weight = FromMainGrad.apply(part, main_grad, compute_type)
        weight.main_grad, weight.grad_added_to_main_grad = main_grad, False
        return weight

    links = chain(activation, tensors, counts, wrap, accumulate_into_main_grad=True)
    return run_chain(links, tensors["x"])


ROUTES = {
    "packed": functional,
    "discrete": partial(functional, arrange=scattered),
    "gate-up": partial(functional, gate_up=True),
    "gate-up lists": partial(functional, arrange=scattered, gate_up=True),
    "ops packed": partial(through_ops, packed=True),
    "ops discrete": through_ops,
    "ops unfused": partial(through_ops, fused=False),
    "ops main_grad": through_main_grad,
}
