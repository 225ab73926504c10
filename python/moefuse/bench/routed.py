"""moefuse.moe beside its peers: a training step, or the forward pass of decoding."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import moefuse
from moefuse.bench import contenders, kernels, measure, peers, routed_workload, workload
from moefuse.bench.contenders import Contender, through_autograd
from moefuse.bench.routed_workload import RoutedShape, RoutedWorkload

DECODED_TOKENS = (1, 64)


def fused(work: RoutedWorkload, **changes: moefuse.QuantizedTensor) -> Contender:
    arguments: dict[str, Any] = {**work.inputs, **changes, "expert_ids": work.expert_ids}
    return through_autograd(
        lambda: moefuse.moe(**arguments, activation=work.activation, recipe=work.recipe),
        list(work.inputs.values()),
        work.dy,
    )


def without_recipe(work: RoutedWorkload) -> Contender:
    return fused(replace(work, recipe=None))


def _grouped_mm_moe(expert_ids: Tensor, inputs: dict[str, Tensor], activation: str) -> Tensor:
    x, w1, w2 = inputs["x"], inputs["w1"], inputs["w2"]
    ids, order = expert_ids.flatten().sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(len(w1), device=x.device), right=True).int()
    probs = inputs["probs"].flatten()[order, None]

    z = torch._grouped_mm(x[order // expert_ids.shape[1]], w1.mT, ends)
    h = routed_workload.activate(z + inputs["b1"][ids] if "b1" in inputs else z, activation) * probs
    rows = torch._grouped_mm(h, w2.mT, ends)
    if "b2" in inputs:
        rows = rows + probs * inputs["b2"][ids]
    by_slot: Tensor = torch.empty_like(rows).index_copy(0, order, rows)
    return by_slot.view(*expert_ids.shape, -1).sum(dim=1)


def compiled(work: RoutedWorkload) -> Contender:
    """Sort, gather, two torch._grouped_mm and combine, under torch.compile with static shapes."""
    layer = torch.compile(_grouped_mm_moe, dynamic=False, fullgraph=True)
    return through_autograd(
        lambda: layer(work.expert_ids, work.inputs, work.shape.activation),
        list(work.inputs.values()),
        work.dy,
    )


def transformers(work: RoutedWorkload) -> Contender:
    """The model's own experts, by transformers' default implementation."""
    from transformers import GptOssConfig, Qwen3MoeConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    shape, inputs = work.shape, work.inputs
    sizes: dict[str, Any] = {
        "hidden_size": shape.hidden,
        "intermediate_size": shape.expert_size,
        "moe_intermediate_size": shape.expert_size,
        "num_local_experts": shape.experts,
        "experts_implementation": "grouped_mm",
    }
    experts: torch.nn.Module
    with torch.device("meta"):
        if shape.is_gpt_oss:
            experts = GptOssExperts(GptOssConfig(**sizes))
            weights = {"gate_up_proj": inputs["w1"].mT, "down_proj": inputs["w2"].mT}
            weights |= {"gate_up_proj_bias": inputs["b1"], "down_proj_bias": inputs["b2"]}
        else:
            experts = Qwen3MoeExperts(Qwen3MoeConfig(**sizes))
            weights = {"gate_up_proj": inputs["w1"], "down_proj": inputs["w2"]}
    experts.load_state_dict(weights, assign=True)
    x, probs = inputs["x"], inputs["probs"]
    return through_autograd(
        lambda: experts(x, work.expert_ids, probs), [x, probs, *experts.parameters()], work.dy
    )


def floor(work: RoutedWorkload) -> Contender:
    device, dtype = work.dy.device, work.dy.dtype
    return contenders.floor(workload.make_workload(work.shape.grouped, "even", device, dtype))


PEERS: dict[str, Callable[[RoutedWorkload], Contender]] = {
    "compiled": compiled,
    "transformers": transformers,
    "floor": floor,
    "no-recipe": without_recipe,
}


def available_peers(
    shapes: Sequence[RoutedShape], device: torch.device, dtype: torch.dtype, decodes: bool
) -> list[str]:
    activations = {shape.activation for shape in shapes}
    is_available = {
        "compiled": device.type == "cuda" and dtype == torch.bfloat16,
        "transformers": bool(find_spec("transformers")) and activations <= {"swiglu", "gpt-oss"},
        "floor": device.type == "cuda" and not decodes and "relu2" not in activations,
        "no-recipe": True,
    }
    return [peer for peer in PEERS if is_available[peer]]


def checked_error(work: RoutedWorkload, results: Sequence[Tensor]) -> float:
    """Of y, and of the gradients if they follow."""
    named = dict(zip(["y", *work.inputs], results, strict=False))
    error = torch.stack(list(routed_workload.errors(work, named))).max().item()
    return measure.require_small(error, work.dy.dtype, work.recipe, str(work.shape))


def compare_steps(
    work: RoutedWorkload, names: Sequence[str], trials: int, steps: int, progress: measure.Progress
) -> peers.Result:
    field = {"moefuse": fused(work)}
    error = checked_error(work, field["moefuse"].step())
    field |= {name: PEERS[name](work) for name in names}
    timings = peers.time_field(
        field, work.shape.operations, work.dy.device, trials, steps, progress
    )
    return peers.Result(work.shape, "routed", error, timings)


def time_kernels(work: RoutedWorkload, steps: int) -> kernels.Result:
    step = fused(work).step
    checked_error(work, step())
    return kernels.time_each(work.shape, "routed", step, steps, work.dy.device)


def compare_decoding(
    work: RoutedWorkload, names: Sequence[str], trials: int, steps: int, progress: measure.Progress
) -> list[peers.Result]:
    """Called from Python, and on a GPU also without host time. A recipe's weights are quantized
    beforehand."""
    frozen = {name: tensor.detach() for name, tensor in work.inputs.items()}
    work, device = replace(work, inputs=frozen), work.dy.device
    field = {"moefuse": fused(work, **_quantized_weights(work))}
    field |= {name: PEERS[name](work) for name in names}
    forwards = {name: torch.no_grad()(own.forward) for name, own in field.items() if own.forward}
    error = checked_error(work, [forwards["moefuse"]()])

    def timed(calls: dict[str, Callable[[], Any]], label: str, at_once: int) -> peers.Result:
        times = measure.median_times(calls, device, trials, steps // at_once, progress)
        times = {name: time / at_once for name, time in times.items()}
        return peers.Result(
            work.shape, label, error, peers.timings(times, work.shape.operations // 3)
        )

    results = [timed(forwards, "decoding", 1)]
    if device.type == "cuda":
        graphs = {n: measure.without_host_time(call, steps, device) for n, call in forwards.items()}
        results.append(timed(graphs, "decoding in a CUDA graph", steps))
    return results


def _quantized_weights(work: RoutedWorkload) -> dict[str, moefuse.QuantizedTensor]:
    if work.recipe is None:
        return {}
    _rows, format = workload.ROW_AND_WEIGHT_FORMATS[type(work.recipe)]
    weights = {
        name: moefuse.quantize(work.inputs[name].contiguous(), format) for name in ("w1", "w2")
    }
    if isinstance(work.recipe, moefuse.FP8Block):
        return weights
    return {name: weight.swizzled() for name, weight in weights.items()}
