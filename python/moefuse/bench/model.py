"""A whole training step of a transformers model, with moefuse and with its default experts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import moefuse
import moefuse.hf
from moefuse.bench import measure
from moefuse.bench.routed_workload import RoutedShape
from moefuse.recipes import Recipe

_IMPLEMENTATIONS = {"moefuse": "moefuse", "transformers": "grouped_mm"}
_SEQUENCE_TOKENS = 4096
# Qwen3-30B-A3B spreads the cost of its vocabulary over this many layers.
_VOCABULARY, _ALL_LAYERS = 151936, 48
_LOSS_TOLERANCE = 0.01


@dataclass(frozen=True)
class Timing:
    milliseconds: float
    tokens_per_second: float
    peak_gib: float | None
    loss: float


@dataclass(frozen=True)
class Result:
    shape: RoutedShape
    layers: int
    timings: dict[str, Timing]

    def __str__(self) -> str:
        lines = [
            f"{self.shape}, {self.layers} layers with attention and AdamW",
            f"  {'':12}{'ms/step':>9}{'tokens/s':>10}{'peak GiB':>10}{'loss':>9}",
        ]
        for name, timing in self.timings.items():
            peak = "-" if timing.peak_gib is None else f"{timing.peak_gib:.1f}"
            lines.append(
                f"  {name:12}{timing.milliseconds:9.1f}{timing.tokens_per_second:10.0f}"
                f"{peak:>10}{timing.loss:9.4f}"
            )
        return "\n".join(lines)


class _Training:
    """Qwen3-30B-A3B's attention around the shape's experts, on random tokens.

    Its vocabulary is cut in proportion to its layers, so that they weigh as much as in all of it.
    """

    def __init__(
        self, shape: RoutedShape, layers: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        config = Qwen3MoeConfig(
            vocab_size=_VOCABULARY * layers // _ALL_LAYERS // 64 * 64,
            num_hidden_layers=layers,
            hidden_size=shape.hidden,
            num_attention_heads=32,
            num_key_value_heads=4,
            moe_intermediate_size=shape.expert_size,
            num_experts=shape.experts,
            num_experts_per_tok=shape.top_k,
            norm_topk_prob=True,
            use_cache=False,
        )
        config.head_dim = 128
        torch.manual_seed(0)
        with device:
            self.model = AutoModelForCausalLM.from_config(config, dtype=dtype)
            length = math.gcd(shape.tokens, _SEQUENCE_TOKENS)
            self.tokens = torch.randint(config.vocab_size, (shape.tokens // length, length))
        # Without a learning rate, so that every step is routed like the first.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0, fused=True)

    def step(self) -> torch.Tensor:
        loss: torch.Tensor = self.model(input_ids=self.tokens, labels=self.tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def compare(
    shape: RoutedShape,
    layers: int,
    device: torch.device,
    dtype: torch.dtype,
    recipe: Recipe | None,
    trials: int,
    steps: int,
    progress: measure.Progress,
) -> Result:
    if shape.activation != "swiglu":
        raise ValueError(f"--model: expected a shape with Qwen3's kind of expert, got {shape.name}")
    progress("building the model")
    training, on_gpu = _Training(shape, layers, device, dtype), device.type == "cuda"

    def trial(implementation: str) -> Sequence[float]:
        training.model.set_experts_implementation(implementation)
        with moefuse.autocast(recipe):
            loss = training.step().item()
            if on_gpu:
                torch.cuda.reset_peak_memory_stats(device)
            time = measure.milliseconds_per_call(training.step, steps, device)
        return time, torch.cuda.max_memory_allocated(device) / 2**30 if on_gpu else 0, loss

    turns = {name: partial(trial, own) for name, own in _IMPLEMENTATIONS.items()}
    timings = {
        name: Timing(time, shape.tokens / time * 1e3, peak if on_gpu else None, loss)
        for name, (time, peak, loss) in measure.medians_in_turns(turns, trials, progress).items()
    }
    ours, theirs = (timing.loss for timing in timings.values())
    if not math.isclose(ours, theirs, rel_tol=_LOSS_TOLERANCE):
        raise measure.WrongResultError(f"{shape}: a loss of {ours:.4f}, against {theirs:.4f}")
    return Result(shape, layers, timings)
