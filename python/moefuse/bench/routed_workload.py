"""The shapes and random data of a benchmark of the routed layer, and its exact results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from moefuse.activations import Activation, ClampedGeGLU, GeGLU, ReLU2, SwiGLU
from moefuse.bench import workload
from moefuse.bench.contenders import swiglu
from moefuse.bench.workload import Shape
from moefuse.recipes import Recipe


def _clamped_swiglu(z: Tensor) -> Tensor:
    gate, up = z.chunk(2, dim=-1)
    return silu(gate.clamp(max=10)) * up.clamp(-10, 10)


def _gpt_oss(z: Tensor) -> Tensor:
    gate, up = z[:, ::2].clamp(max=7), z[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def _geglu(z: Tensor) -> Tensor:
    gate, up = z.chunk(2, dim=-1)
    return gelu(gate, approximate="tanh") * up


# As moefuse takes them, and in plain PyTorch.
ACTIVATIONS: dict[str, tuple[Activation, Callable[[Tensor], Tensor]]] = {
    "swiglu": (SwiGLU(), swiglu),
    "clamped-swiglu": (ClampedGeGLU(limit=10, alpha=1, offset=0), _clamped_swiglu),
    "gpt-oss": (ClampedGeGLU(interleave=1), _gpt_oss),
    "geglu": (GeGLU(), _geglu),
    "relu2": (ReLU2(), lambda z: z.relu().square()),
}


@dataclass(frozen=True)
class RoutedShape:
    name: str
    tokens: int
    experts: int
    top_k: int
    hidden: int
    expert_size: int
    activation: str = "swiglu"

    @property
    def is_gpt_oss(self) -> bool:
        """Which also has biases, and transposed weights."""
        return self.activation == "gpt-oss"

    @property
    def fc1_size(self) -> int:
        return ACTIVATIONS[self.activation][0].inputs * self.expert_size

    @property
    def grouped(self) -> Shape:
        """With as many rows, evenly spread, or at least one for each expert."""
        rows = max(1, self.tokens * self.top_k // self.experts)
        return Shape(self.name, self.experts, rows, self.hidden, self.expert_size)

    @property
    def operations(self) -> int:
        return 6 * self.tokens * self.top_k * self.hidden * (self.fc1_size + self.expert_size)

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
        RoutedShape("gpt-oss-20b", 8192, 32, 4, 2880, 2880, "gpt-oss"),
        RoutedShape("gpt-oss-120b", 8192, 128, 4, 2880, 2880, "gpt-oss"),
        RoutedShape("qwen3-235b", 8192, 128, 8, 4096, 1536),
        RoutedShape("qwen3.5-35b", 8192, 256, 8, 2048, 512),
        RoutedShape("qwen3.5-122b", 8192, 256, 8, 3072, 1024),
        RoutedShape("qwen3.5-397b", 8192, 512, 10, 4096, 1024),
        RoutedShape("deepseek-v2-lite", 8192, 64, 6, 2048, 1408),
        RoutedShape("deepseek-v3", 4096, 256, 8, 7168, 2048),
        RoutedShape("deepseek-v4", 8192, 256, 6, 4096, 2048, "clamped-swiglu"),
        RoutedShape("kimi-k2", 4096, 384, 8, 7168, 2048),
        RoutedShape("mixtral-8x7b", 8192, 8, 2, 4096, 14336),
        RoutedShape("olmoe-1b-7b", 8192, 64, 8, 2048, 1024),
        RoutedShape("granite-3-1b", 8192, 32, 8, 1024, 512),
        RoutedShape("granite-3-3b", 8192, 40, 8, 1536, 512),
        RoutedShape("nemotron-3-nano", 8192, 128, 6, 2688, 1856, "relu2"),
        RoutedShape("gemma-4-26b", 8192, 128, 8, 2816, 704, "geglu"),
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
        return ACTIVATIONS[self.shape.activation][0]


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
        "w1": weights(shape.fc1_size, hidden),
        "w2": weights(hidden, width),
        "probs": logits.softmax(dim=-1).to(dtype),
    }
    if shape.is_gpt_oss:
        inputs |= {
            "b1": normal((experts, shape.fc1_size), 0.1),
            "b2": normal((experts, hidden), 0.1),
        }
    leaves = {name: tensor.requires_grad_() for name, tensor in inputs.items()}
    return RoutedWorkload(shape, expert_ids, leaves, normal((tokens, hidden), 1), recipe)


def activate(z: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation][1](z)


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
        h = activate(z, work.shape.activation)
        y = (h @ own["w2"].T + own.get("b2", 0)) * own["probs"][:, None]
        sums["y"].index_add_(0, tokens, y.detach())
        gradients = torch.autograd.grad(y, list(own.values()), work.dy[tokens].double())
        for name, gradient in zip(own, gradients, strict=True):
            if name in places:
                sums[name].index_put_(places[name], gradient, accumulate=True)
            elif name in results:
                yield error(results[name][expert], gradient)
    yield from (error(results[name], exact) for name, exact in sums.items() if name in results)
