"""The shapes, counts and random data of a benchmark."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from moefuse.recipes import MXFP8, NVFP4, FP8Block, Recipe


@dataclass(frozen=True)
class Shape:
    name: str
    experts: int
    mean_rows: int
    hidden: int
    expert_size: int

    @property
    def rows(self) -> int:
        return self.experts * self.mean_rows

    @property
    def fc1_size(self) -> int:
        return 2 * self.expert_size

    @property
    def operations(self) -> int:
        """Of a step: FC1 and FC2, each once forward and twice backward."""
        return 18 * self.rows * self.hidden * self.expert_size

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.experts} experts x {self.mean_rows} rows, "
            f"H {self.hidden}, F {self.expert_size}"
        )


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("qwen3.5-ep32", 16, 2560, 4096, 1024),
        Shape("deepseek-v3-ep32", 8, 4096, 7168, 2048),
        Shape("qwen3-30b", 128, 1024, 2048, 768),
        Shape("small", 8, 256, 512, 256),
    )
}
FUSION_ROWS = {"qwen3.5-ep32": (2560, 4096, 8192)}
DISTRIBUTIONS = ("even", "ragged", "skewed")
RECIPES: dict[str, Recipe] = {
    "fp8": FP8Block(),
    "fp8-fp32-scales": FP8Block(power_of_two=False),
    "mxfp8": MXFP8(),
    "nvfp4": NVFP4(),
}
ROW_AND_WEIGHT_FORMATS = {
    FP8Block: ("fp8_1x128", "fp8_128x128"),
    MXFP8: ("mxfp8", "mxfp8"),
    NVFP4: ("nvfp4", "nvfp4_16x16"),
}


def parse_shape(text: str) -> Shape:
    if text in SHAPES:
        return SHAPES[text]
    return Shape("custom", *parse_sizes(text, SHAPES, "EXPERTSxROWSxHxF", "8x256x512x256"))


def parse_sizes(text: str, names: Iterable[str], form: str, example: str) -> list[int]:
    if not re.fullmatch("x".join([r"[1-9]\d{0,9}"] * len(example.split("x"))), text):
        raise ValueError(
            f"shape: expected one of {', '.join(names)}, or {form} such as {example}, got {text!r}"
        )
    return [int(size) for size in text.split("x")]


def require_room(shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
    """Refuses a shape whose step cannot fit, before anything is allocated for it."""
    weights = 3 * shape.experts * shape.hidden * shape.expert_size
    per_row = 4 * shape.hidden + 5 * shape.expert_size  # x, y, z and their gradients, and h
    needed = (2 * weights + shape.rows * per_row) * dtype.itemsize
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise ValueError(
            f"{shape} needs at least {needed / 2**30:.0f} GiB, "
            f"and {device} has {memory / 2**30:.0f}"
        )


def make_counts(shape: Shape, distribution: str) -> list[int]:
    """Ragged shares are uniform from 0.5 to 1.5 times the mean. Skewed gives one expert half."""
    shares = torch.ones(shape.experts, dtype=torch.float64)
    if distribution == "ragged":
        shares.uniform_(0.5, 1.5, generator=torch.Generator().manual_seed(0))
    elif distribution == "skewed":
        shares[shape.experts // 2] = max(1, shape.experts - 1)
    ends = (shares.cumsum(0) / shares.sum() * shape.rows).round().long().tolist()
    return [end - begin for begin, end in itertools.pairwise([0, *ends])]


@dataclass(frozen=True)
class Workload:
    shape: Shape
    distribution: str
    counts: list[int]
    x: torch.Tensor
    w1: torch.Tensor
    w2: torch.Tensor
    probs: torch.Tensor
    dy: torch.Tensor
    recipe: Recipe | None = None

    @property
    def inputs(self) -> tuple[torch.Tensor, ...]:
        """What a step makes gradients for."""
        return self.x, self.w1, self.w2, self.probs


def normal_source(
    device: torch.device, dtype: torch.dtype
) -> Callable[[Sequence[int], float], torch.Tensor]:
    """Draws tensors of a given size and scale, the same ones in every run."""
    generator = torch.Generator(device).manual_seed(0)
    return lambda size, scale: torch.empty(size, device=device, dtype=dtype).normal_(
        0, scale, generator=generator
    )


def make_workload(
    shape: Shape, distribution: str, device: torch.device, dtype: torch.dtype
) -> Workload:
    """Random data, scaled so that the results are near 1."""
    normal = normal_source(device, dtype)
    experts, rows, hidden, width = shape.experts, shape.rows, shape.hidden, shape.expert_size
    probs = torch.empty(rows).uniform_(0.1, 1, generator=torch.Generator().manual_seed(0))
    return Workload(
        shape,
        distribution,
        make_counts(shape, distribution),
        x=normal((rows, hidden), 1).requires_grad_(),
        w1=normal((experts, 2 * width, hidden), hidden**-0.5).requires_grad_(),
        w2=normal((experts, hidden, width), width**-0.5).requires_grad_(),
        probs=probs.to(device).requires_grad_(),
        dy=normal((rows, hidden), 1),
    )
