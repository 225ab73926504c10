"""Trains a small byte-level mixture-of-experts language model on any text file.

    python examples/train_lm.py README.md --compare

With --compare, a copy of the model whose experts are a plain PyTorch loop trains on the same
batches, and both losses are printed. A GPU computes in BF16 over FP32 parameters, a CPU in FP32.
With --recipe, copies whose experts multiply in FP8, MXFP8 or NVFP4 train beside it too.

    torchrun --standalone --nproc-per-node 2 examples/train_lm.py README.md

splits the experts and each batch among the ranks, and gives the losses of one process.
"""

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import moefuse

BYTE_VALUES = 256
BALANCE_WEIGHT = 0.01
RECIPES = {"fp8": moefuse.FP8Block(), "mxfp8": moefuse.MXFP8(), "nvfp4": moefuse.NVFP4()}


class PlainMoE(moefuse.MoE):
    """What moefuse.MoE computes, from the same parameters, as a loop over experts."""

    def forward(self, x: Tensor, *, return_router: bool) -> moefuse.MoEOutput:
        logits = self.router(x).float()
        scores = logits.softmax(dim=-1)
        probs, expert_ids = scores.topk(self.top_k)
        y, imbalance = torch.zeros_like(x), 0
        for expert, (first, second) in enumerate(zip(self.w1, self.w2, strict=True)):
            is_chosen = expert_ids == expert
            tokens = is_chosen.any(dim=-1)
            gate, up = F.linear(x[tokens], first).chunk(2, dim=-1)
            y[tokens] += F.linear(F.silu(gate) * up * probs[is_chosen][:, None], second)
            imbalance += len(self.w1) * is_chosen.float().mean() * scores[..., expert].mean()
        return moefuse.MoEOutput(y, logits, imbalance)


# (hidden_size, expert_size, num_experts, top_k) -> a layer.
Experts = Callable[[int, int, int, int], moefuse.MoE]


@dataclass(frozen=True)
class Size:
    layers: int = 2
    hidden: int = 128
    heads: int = 4
    experts: int = 8
    top_k: int = 2
    expert_size: int = 128
    context: int = 64
    batch: int = 16


class Block(nn.Module):
    def __init__(self, size: Size, experts: Experts) -> None:
        super().__init__()
        self.heads = size.heads
        self.attention_norm, self.mixture_norm = nn.RMSNorm(size.hidden), nn.RMSNorm(size.hidden)
        self.qkv = nn.Linear(size.hidden, 3 * size.hidden, bias=False)
        self.project = nn.Linear(size.hidden, size.hidden, bias=False)
        self.mixture = experts(size.hidden, size.expert_size, size.experts, size.top_k)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        mixed, _logits, imbalance = self.mixture(self.mixture_norm(x), return_router=True)
        return x + mixed, imbalance


class LanguageModel(nn.Module):
    def __init__(self, size: Size, experts: Experts) -> None:
        super().__init__()
        self.embed = nn.Embedding(BYTE_VALUES, size.hidden)
        self.positions = nn.Parameter(torch.zeros(size.context, size.hidden))
        self.blocks = nn.ModuleList(Block(size, experts) for _ in range(size.layers))
        self.head = nn.Sequential(nn.RMSNorm(size.hidden), nn.Linear(size.hidden, BYTE_VALUES))

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """From [batch, context + 1] bytes to the loss in nats per byte, and the balance loss."""
        x = self.embed(windows[:, :-1]) + self.positions
        imbalance = x.new_zeros(())
        for block in self.blocks:
            x, own_imbalance = block(x)
            imbalance = imbalance + own_imbalance
        return F.cross_entropy(self.head(x).flatten(0, 1), windows[:, 1:].flatten()), imbalance


class Trainer:
    def __init__(self, size: Size, experts: Experts, device: torch.device) -> None:
        torch.manual_seed(0)  # every trainer starts from the same weights
        self.model: nn.Module = LanguageModel(size, experts).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=2e-3)

    def compute_gradients(self, windows: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=windows.is_cuda):
            loss, imbalance = self.model(windows)
        (loss + BALANCE_WEIGHT * imbalance).backward()
        return loss.detach()

    def step(self, windows: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.compute_gradients(windows)
        self.optimizer.step()
        return loss


class ParallelTrainer(Trainer):
    """Each rank has a slice of the experts and of the batch, and all of the other parameters."""

    def __init__(self, size: Size, experts: Experts, device: torch.device) -> None:
        world = dist.group.WORLD
        super().__init__(size, partial(experts, expert_group=world, balance_group=world), device)
        self.expert_weights = moefuse.distributed.exclude_experts_from_ddp(self.model)
        self.model = DistributedDataParallel(self.model)

    def compute_gradients(self, windows: Tensor) -> Tensor:
        ranks = dist.get_world_size()
        loss = super().compute_gradients(windows.chunk(ranks)[dist.get_rank()])
        for weight in self.expert_weights:
            weight.grad /= ranks  # it is the sum over the ranks, where DDP takes the mean
        dist.all_reduce(loss)
        return loss / ranks


def train(
    text: bytes, size: Size, device: torch.device, steps: int, lines: int, field: dict[str, Experts]
) -> None:
    kind = ParallelTrainer if dist.is_initialized() else Trainer
    trainers = {name: kind(size, experts, device) for name, experts in field.items()}
    all_windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(
        0, size.context + 1, 1
    )
    generator = torch.Generator().manual_seed(0)

    def show(*cells: str) -> None:
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(*cells, flush=True)

    show(f"Mean loss in nats per byte, on {device}")
    show(f"{'step':>6}", *(f"{name:>9}" for name in trainers))
    losses = []
    for step in range(1, steps + 1):
        chosen = torch.randint(len(all_windows), (size.batch,), generator=generator)
        windows = all_windows[chosen].to(device, torch.long)
        losses.append(torch.stack([trainer.step(windows) for trainer in trainers.values()]))
        if step % max(1, steps // lines) == 0 or step == steps:
            means = torch.stack(losses).mean(dim=0).tolist()
            show(f"{step:6}", *(f"{mean:9.4f}" for mean in means))
            losses.clear()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="any file; it is read as bytes")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--lines", type=int, default=10, help="how often to print the loss")
    parser.add_argument(
        "--recipe",
        action="append",
        choices=RECIPES,
        default=[],
        help="train under this recipe beside it; may be repeated",
    )
    parser.add_argument("--compare", action="store_true", help="train plain PyTorch beside it")
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    arguments = parser.parse_args()

    size, report = Size(), moefuse.describe_device(arguments.device)
    try:
        text = arguments.text.read_bytes()
    except OSError as error:
        parser.error(f"{arguments.text}: {error.strerror}")
    if len(text) <= size.context:
        parser.error(f"{arguments.text}: expected more than {size.context} bytes, got {len(text)}")
    for name in ("steps", "lines"):
        if (value := getattr(arguments, name)) < 1:
            parser.error(f"--{name}: expected at least 1, got {value}")
    if report.kernels is None:
        parser.error(f"no kernels for {arguments.device}: {report.reason}; try --device cpu")

    field: dict[str, Experts] = {"moefuse": moefuse.MoE}
    for name in arguments.recipe:
        field[name] = partial(moefuse.MoE, recipe=RECIPES[name])
    if arguments.compare:
        field["pytorch"] = PlainMoE
    run = partial(
        train, text, size, torch.device(arguments.device), arguments.steps, arguments.lines, field
    )
    if not dist.is_torchelastic_launched():
        run()
        return

    if arguments.compare:
        parser.error("--compare: expected one process, as the plain loop has no expert parallelism")
    if size.experts % (ranks := int(os.environ["WORLD_SIZE"])) != 0:
        parser.error(f"expected ranks that divide the {size.experts} experts, got {ranks}")
    if arguments.device == "cuda":
        if (gpus := torch.cuda.device_count()) < int(os.environ["LOCAL_WORLD_SIZE"]):
            parser.error(f"expected a GPU for each rank, got {gpus}; try --device cpu")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    run()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
