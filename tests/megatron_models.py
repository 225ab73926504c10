"""Small Megatron-Core layers with known weights, and what they need to run on a CPU."""

import dataclasses
import functools
from contextlib import ExitStack, nullcontext
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import activations, parallel_state, tensor_parallel
from megatron.core.fusions import fused_bias_geglu
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.transformer_config import TransformerConfig
from torch.nn import functional

from moefuse.megatron import GroupedExperts, replace_experts

EXPERTS, HIDDEN, WIDTH, TOKENS = 8, 64, 96, 256

# By name, as Megatron's compiled functions cannot be pickled.
FUNCTIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "tanh_gelu": partial(functional.gelu, approximate="tanh"),
    "fast_gelu": activations.fast_gelu,
    "quick_gelu": fused_bias_geglu.quick_gelu,
    "other_quick_gelu": activations.quick_gelu,
    "squared_relu": activations.squared_relu,
}


@dataclasses.dataclass(frozen=True)
class Setup:
    """`options` are the config's. `unchecked` ones are set after Megatron's own checks, which
    would ask for Transformer Engine or for other options that are beside the point."""

    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    ep: int = 1
    tp: int = 1
    etp: int = 1
    options: dict = dataclasses.field(default_factory=dict)
    unchecked: dict = dataclasses.field(default_factory=dict)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def config(self):
        options = {
            "num_layers": 2,
            "hidden_size": HIDDEN,
            "num_attention_heads": 4,
            "num_moe_experts": EXPERTS,
            "moe_ffn_hidden_size": WIDTH,
            "moe_router_topk": 2,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
            "moe_token_dispatcher_type": "alltoall",
            "gated_linear_unit": True,
            "activation_func": "silu",
            "add_bias_linear": False,
            "params_dtype": self.dtype,
            "bf16": self.dtype == torch.bfloat16,
            "expert_model_parallel_size": self.ep,
            "tensor_model_parallel_size": self.tp,
            "expert_tensor_parallel_size": self.etp,
            "sequence_parallel": self.tp > 1,
            **self.options,
        }
        options["activation_func"] = FUNCTIONS[options["activation_func"]]
        config = TransformerConfig(**options)
        vars(config).update(self.unchecked)
        return config

    def layer(self, ours=True):
        spec = get_moe_module_spec(use_te=False, num_experts=EXPERTS, moe_grouped_gemm=False)
        layer = (replace_experts(spec) if ours else spec)(self.config(), layer_number=1)
        assert isinstance(layer.experts, GroupedExperts) == ours
        return layer.to(self.device)


def _already_on_cpu(value, as_numpy=False, **_):
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


def _without_cuda():
    """Megatron asks CUDA for its device, its streams and its random state."""
    return [
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: False,
            current_device=lambda: "cpu",
            current_stream=mock.Mock(),
            Stream=mock.Mock(),
            Event=mock.Mock(),
            stream=lambda _: nullcontext(),
            manual_seed=torch.default_generator.manual_seed,
            get_rng_state=torch.get_rng_state,
        ),
        mock.patch.multiple(
            tensor_parallel.random,
            _get_cuda_rng_state=lambda *_, **__: torch.get_rng_state(),
            _set_cuda_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
        ),
        mock.patch.object(token_dispatcher.MoEAlltoAllTokenDispatcher, "cuda_dtoh_stream", None),
        mock.patch.object(token_dispatcher, "maybe_move_tensor_to_cpu", _already_on_cpu),
    ]


@functools.lru_cache(maxsize=1)
def _form_groups(_device, ep, tp, etp):
    """Anew for another device too, as Megatron keeps buffers with them."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tp, expert_model_parallel_size=ep, expert_tensor_parallel_size=etp
    )


def seed():
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    torch.default_generator.manual_seed(2)


def in_megatron(function):
    """For a function that runs on each rank, and whose first argument is a Setup."""

    @functools.wraps(function)
    def run(setup, *arguments, **keywords):
        with ExitStack() as stack:
            for patch in _without_cuda() if setup.device == "cpu" else []:
                stack.enter_context(patch)
            # Compiling Megatron's small functions would take most of the time.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            _form_groups(setup.device, setup.ep, setup.tp, setup.etp)
            seed()
            return function(setup, *arguments, **keywords)

    return run


def normal(number, *shape):
    """Values that BF16 holds, so that layers of either type get the same."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(number)).bfloat16().float()


def coarse(number, *shape):
    """With these as x and four times FC1's weights, BF16 holds FC1's output exactly, so that a
    clamp cuts the same gradients in either type."""
    return normal(number, *shape).round().clamp(-1, 1)


def whole_weights(config):
    """By name, [EXPERTS, ...] each, with the gate in the first half."""
    hidden = config.moe_latent_size or HIDDEN
    outputs = WIDTH * (2 if config.gated_linear_unit else 1)
    return {
        "linear_fc1.weight": coarse(1, EXPERTS, outputs, hidden) / 4,
        "linear_fc1.bias": coarse(2, EXPERTS, outputs) / 4,
        "linear_fc2.weight": normal(3, EXPERTS, hidden, WIDTH) / 8,
        "linear_fc2.bias": normal(4, EXPERTS, hidden),
    }


def shards(experts):
    """Each parameter of either kind of experts, its name among the whole weights, and its index
    within that."""
    config, (rank, size) = experts.config, (experts.tp_group.rank(), experts.tp_group.size())
    columns = rows = torch.arange(WIDTH).chunk(size)[rank]
    if config.gated_linear_unit:
        run = config.moe_mlp_glu_interleave_size or len(columns)
        rows = torch.stack([columns.view(-1, run), columns.view(-1, run) + WIDTH], 1).flatten()
    for name, parameter in experts.named_parameters():
        if name.startswith("local_experts."):
            _, number, kind = name.split(".", 2)
        else:
            kind = name.rstrip("0123456789")
            number = name.removeprefix(kind)
        expert = experts.ep_group.rank() * experts.num_local_experts + int(number)
        within = {"linear_fc2.weight": (slice(None), columns), "linear_fc2.bias": ()}
        yield parameter, kind, (expert, *within.get(kind, (rows,)))


@torch.no_grad()
def fill(experts):
    # Megatron adds FC2's bias in place, to a view that autograd protects when there is one rank.
    for expert in getattr(experts, "local_experts", []):
        expert.linear_fc2.register_forward_hook(lambda _, __, pair: (pair[0].clone(), pair[1]))
    whole = whole_weights(experts.config)
    for parameter, kind, index in shards(experts):
        parameter.copy_(whole[kind][index])


@torch.no_grad()
def filled_layer(setup, ours=True, idle_experts=0):
    """The last `idle_experts` get no token, as column 0 of `tokens()` is 1."""
    layer = setup.layer(ours)
    fill(layer.experts)
    layer.router.weight.copy_(normal(5, EXPERTS, HIDDEN) / 8)
    layer.router.weight[EXPERTS - idle_experts :, 0] = -64
    if layer.router.bias is not None:
        layer.router.bias.zero_()
    return layer


def tokens(setup):
    """This rank's x and dy, [tokens, 1, HIDDEN] each."""
    x, dy = coarse(6, TOKENS, 1, HIDDEN), normal(7, TOKENS, 1, HIDDEN)
    x[..., 0] = 1
    own = (values.chunk(dist.get_world_size())[dist.get_rank()] for values in (x, dy))
    return [values.to(setup.device, setup.dtype) for values in own]


def gradients(experts, attribute="grad"):
    """Shaped like the whole weights, and zero where another rank holds them."""
    whole = whole_weights(experts.config)
    results = {kind: torch.zeros_like(whole[kind]) for _, kind, _ in shards(experts)}
    for parameter, kind, index in shards(experts):
        results[kind][index] = getattr(parameter, attribute).float().cpu()
    return results
