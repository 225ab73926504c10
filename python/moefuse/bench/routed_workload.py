"""The shapes and random data of a benchmark of the routed layer, and its exact results."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moefuse.activations import Activation, ClampedGeGLU, SwiGLU
from moefuse.bench import workload
from moefuse.bench.workload import Shape
from moefuse.recipes import Recipe


@dataclass(frozen=True)
class RoutedShape:
    name: str
    tokens: int
    experts: int
    top_k: int
    hidden: int
    expert_size: int
    is_gpt_oss: bool = False
    """With biases, the clamped and interleaved gate, and transposed weights."""

    @property
    def grouped(self) -> Shape:
        """With as many rows, evenly spread, or at least one for each expert."""
        rows = max(1, self.tokens * self.top_k // self.experts)
        return Shape(self.name, self.experts, rows, self.hidden, self.expert_size)

    @property
    def operations(self) -> int:
        return 18 * self.tokens * self.top_k * self.hidden * self.expert_size

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.tokens} tokens, top {self.top_k} of {self.experts} experts, "
            f"H {self.hidden}, F {self.expert_size}"
        )


SHAPES = {
    shape.name: shape
    for shape in (
        RoutedShape("qwen3-30b", 16384, 128, 8, 2048, 768),
        RoutedShape("fine-7b", 24576, 128, 8, 1536, 256),
        RoutedShape("gpt-oss-20b", 8192, 32, 4, 2880, 2880, is_gpt_oss=True),
        RoutedShape("deepseek-v3", 4096, 256, 8, 7168, 2048),
        RoutedShape("small", 1024, 8, 2, 512, 256),
    )
}


def parse_shape(text: str) -> RoutedShape:
    if text in SHAPES:
        return SHAPES[text]
    sizes = workload.parse_sizes(text, SHAPES, "TOKENSxEXPERTSxKxHxF", "1024x8x2x512x256")
    tokens, experts, top_k, hidden, width = sizes
    if top_k > experts:
        raise ValueError(f"shape: expected K of at most {experts}, the experts, got {top_k}")
    return RoutedShape("custom", tokens, experts, top_k, hidden, width)


@dataclass(frozen=True)
class RoutedWorkload:
    shape: RoutedShape
    expert_ids: Tensor
    inputs: dict[str, Tensor]
    """What a step makes gradients for, by the names of `moe`."""
    dy: Tensor
    recipe: Recipe | None

    @property
    def activation(self) -> Activation:
        return ClampedGeGLU(interleave=1) if self.shape.is_gpt_oss else SwiGLU()


def make_workload(
    shape: RoutedShape,
    device: torch.device,
    dtype: torch.dtype,
    recipe: Recipe | None,
    ranks: int = 1,
) -> RoutedWorkload:
    """Routed by random logits, and scaled so that the results are near 1. It has the experts of one
    of the ranks."""
    normal = workload.normal_source(device, dtype)
    tokens, hidden, width = shape.tokens, shape.hidden, shape.expert_size
    experts = shape.experts // ranks

    def weights(outputs: int, inputs: int) -> Tensor:
        if shape.is_gpt_oss:
            return normal((experts, inputs, outputs), inputs**-0.5).mT
        return normal((experts, outputs, inputs), inputs**-0.5)

    logits, expert_ids = normal((tokens, shape.experts), 1).float().topk(shape.top_k)
    inputs = {
        "x": normal((tokens, hidden), 1),
        "w1": weights(2 * width, hidden),
        "w2": weights(hidden, width),
        "probs": logits.softmax(dim=-1).to(dtype),
    }
    if shape.is_gpt_oss:
        inputs |= {"b1": normal((experts, 2 * width), 0.1), "b2": normal((experts, hidden), 0.1)}
    leaves = {name: tensor.requires_grad_() for name, tensor in inputs.items()}
    return RoutedWorkload(shape, expert_ids, leaves, normal((tokens, hidden), 1), recipe)


def activate(z: Tensor, is_gpt_oss: bool) -> Tensor:
    if not is_gpt_oss:
        gate, up = z.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate) * up
    gate, up = z[:, ::2].clamp(max=7), z[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def errors(work: RoutedWorkload, results: dict[str, Tensor]) -> Iterator[Tensor]:
    """The relative L2 errors against FP64 of y and of any gradients, a weight's for each expert."""
    by_token = {"y": work.dy, "x": work.dy, "probs": work.expert_ids}
    sums = {name: torch.zeros_like(like, dtype=torch.float64) for name, like in by_token.items()}

    def error(actual: Tensor, exact: Tensor) -> Tensor:
        return (actual.detach() - exact).norm() / exact.norm().clamp_min(1e-300)  # type: ignore[no-any-return]

    for expert in range(work.shape.experts):
        tokens, slots = torch.where(work.expert_ids == expert)
        places: dict[str, Any] = {"x": (tokens,), "probs": (tokens, slots)}
        own = {
            name: whole.detach()[places.get(name, expert)].double().requires_grad_()
            for name, whole in work.inputs.items()
        }
        z = own["x"] @ own["w1"].T + own.get("b1", 0)
        h = activate(z, work.shape.is_gpt_oss)
        y = (h @ own["w2"].T + own.get("b2", 0)) * own["probs"][:, None]
        sums["y"].index_add_(0, tokens, y.detach())
        gradients = torch.autograd.grad(y, list(own.values()), work.dy[tokens].double())
        for name, gradient in zip(own, gradients, strict=True):
            if name in places:
                sums[name].index_put_(places[name], gradient, accumulate=True)
            elif name in results:
                yield error(results[name][expert], gradient)
    yield from (error(results[name], exact) for name, exact in sums.items() if name in results)
