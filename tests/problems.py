"""Random layers, scaled so that their results are near 1, and the ways to run them."""

import contextlib
import dataclasses

import torch

import moefuse
import reference
import reference_fp8
import reference_microscaling
import routes

ROW_TENSORS = ("x", "probs", "bias_scale")


@dataclasses.dataclass(frozen=True)
class Problem:
    tensors: dict  # by the layer's argument names
    counts: list
    dy: torch.Tensor
    activation: object = None  # None for a linear layer
    route: str = "packed"  # see routes.py
    recipe: object = None

    def replace(self, **tensors):
        """With other tensors. None leaves one out."""
        dy = tensors.pop("dy", self.dy)
        merged = {name: t for name, t in {**self.tensors, **tensors}.items() if t is not None}
        return dataclasses.replace(self, tensors=merged, dy=dy)

    def with_counts(self, counts):
        return dataclasses.replace(self, counts=counts)

    def in_float32(self):
        """As parameters are under autocast. dy keeps the compute type."""
        return self.replace(**{name: tensor.float() for name, tensor in self.tensors.items()})

    def by(self, route):
        return dataclasses.replace(self, route=route)

    def under(self, recipe):
        return dataclasses.replace(self, recipe=recipe)

    def take_rows(self, rows, counts):
        taken = {name: t[rows] for name, t in self.tensors.items() if name in ROW_TENSORS}
        return self.replace(dy=self.dy[rows], **taken).with_counts(counts)

    def forward(self, counts=None, **tensors):
        if counts is None:
            counts = torch.tensor(self.counts, device=self.dy.device)
        with contextlib.nullcontext() if self.recipe is None else moefuse.autocast(self.recipe):
            return routes.ROUTES[self.route](
                self.activation, **{**self.tensors, **tensors, "counts": counts}
            )

    def run(self, counts=None, wanted=None):
        """y, and each wanted gradient under the name of its input."""
        leaves = {
            name: self.tensors[name].detach().requires_grad_() for name in wanted or self.tensors
        }
        return results_of(self.forward(counts, **leaves), leaves, self.dy)

    def expected(self, every_rounding=False):
        leaves = {
            name: t.detach().cpu().double().requires_grad_() for name, t in self.tensors.items()
        }
        product = reference.plain_product if self.recipe is None else self._rounding_product
        if self.activation is None:
            y = reference.linear(**leaves, counts=self.counts, product=product)
        else:
            y = reference.mlp(
                **leaves,
                counts=self.counts,
                activation=self.activation,
                z_type=self.dy.dtype,
                other_type=self.dy.dtype if every_rounding or self.recipe else torch.float64,
                product=product,
                w1_parts=2
                if self.route.startswith("gate-up") and isinstance(self.recipe, moefuse.FP8Block)
                else 1,
            )
        return results_of(y, leaves, self.dy.cpu().double())

    def _rounding_product(self, rows, weight):
        if not isinstance(self.recipe, moefuse.FP8Block):
            return reference_microscaling.Product.apply(rows, weight, self.dy.dtype, self.recipe)
        return reference_fp8.Product.apply(rows, weight, self.dy.dtype, self.recipe.power_of_two)


def results_of(y, leaves, dy):
    gradients = torch.autograd.grad(y, list(leaves.values()), dy)
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


class Normal:
    def __init__(self, device, dtype):
        self.generator = torch.Generator().manual_seed(0)
        self.device, self.dtype = device, dtype

    def values(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def scales(self, rows):
        return torch.rand(rows, generator=self.generator) + 0.5

    def weight_scale(self, depth):
        return depth**-0.5

    def matrix(self, *shape):
        return self.values(*shape).to(self.device, self.dtype)

    def weights(self, *shape, transposed):
        w = (self.values(*shape) * self.weight_scale(shape[-1])).to(self.device, self.dtype)
        return w.mT.contiguous().mT if transposed else w


class Exact(Normal):
    """Small integers times a power of two per 8x8 block. Every FP32 sum of them is exact."""

    def values(self, *shape):
        *outer, rows, columns = shape
        exponents = torch.randint(
            -1, 1, (*outer, rows // 8 + 1, columns // 8), generator=self.generator
        )
        blocks = exponents.repeat_interleave(8, -2)[..., :rows, :].repeat_interleave(8, -1)
        return torch.randint(-2, 3, shape, generator=self.generator) * 2.0**blocks

    def scales(self, rows):
        return torch.randint(0, 3, (rows,), generator=self.generator).float()

    def weight_scale(self, depth):
        return 0.25


class ExactInFp8(Exact):
    """Signs times a power of two for each row, each column and each 128 x 128 block, so that scales
    differ in every direction. E4M3 holds them, and a block's sum fits the 14 bits of an FP8 MMA."""

    def values(self, *shape):
        *outer, rows, columns = shape

        def draw(low, high, *size):
            return torch.randint(low, high + 1, (*outer, *size), generator=self.generator)

        blocks = draw(-3, -1, rows // 128 + 1, columns // 128 + 1)
        blocks = blocks.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]
        return draw(-1, 1, rows, columns) * 2.0 ** (
            blocks + draw(0, 1, rows, 1) + draw(0, 1, 1, columns)
        )


def exact_mlp(device, dtype=torch.bfloat16, counts=(70, 0, 130), hidden=72, width=40, **options):
    return mlp_problem(
        device,
        dtype,
        list(counts),
        hidden,
        width,
        activation=polynomial_glu(),
        data=Exact,
        **options,
    )


def polynomial_glu(interleave=None):
    """For Exact data: with alpha = 0 the sigmoid is exactly 1/2."""
    return moefuse.ClampedGeGLU(limit=2.0, alpha=0.0, offset=1.0, interleave=interleave)


def linear_problem(
    device, dtype, counts, inputs=256, outputs=256, *, spare=0, transposed=False, data=Normal
):
    draw, rows = data(device, dtype), sum(counts) + spare
    tensors = {
        "x": draw.matrix(rows, inputs),
        "w": draw.weights(len(counts), outputs, inputs, transposed=transposed),
        "bias": draw.matrix(len(counts), outputs),
        "bias_scale": draw.scales(rows).to(device),
    }
    return Problem(tensors, counts, draw.matrix(rows, outputs))


def mlp_problem(
    device,
    dtype,
    counts,
    hidden=256,
    width=256,
    *,
    activation=None,
    spare=0,
    transposed=False,
    data=Normal,
):
    draw, rows, experts = data(device, dtype), sum(counts) + spare, len(counts)
    z_width = width if isinstance(activation, moefuse.ReLU2) else 2 * width
    tensors = {
        "x": draw.matrix(rows, hidden),
        "w1": draw.weights(experts, z_width, hidden, transposed=transposed),
        "w2": draw.weights(experts, hidden, width, transposed=transposed),
        "probs": draw.scales(rows).to(device),
        "b1": draw.matrix(experts, z_width) / 2,
        "b2": draw.matrix(experts, hidden) / 2,
        "bias_scale": draw.scales(rows).to(device),
    }
    if z_width == width and data is Normal:
        tensors["w1"] *= 0.6  # the square of z is then as large as a GLU of it
    return Problem(tensors, counts, draw.matrix(rows, hidden), activation or moefuse.SwiGLU())
