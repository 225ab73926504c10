"""torchtitan's MoE layer, for whichever release is installed. Import it after torchtitan."""

import contextlib
import copy
import importlib.util
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torchtitan
from torchtitan.config.override import OverrideConfig, apply_overrides
from torchtitan.models.common import config_utils

from judge import TOLERANCES, assert_rows_close

RELEASE = tuple(map(int, torchtitan.__version__.split(".")[:2]))
HAS_INNER_EXPERTS = RELEASE == (0, 3)
OVERRIDE = "moefuse.torchtitan.fused_experts"
EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 4, 2, 128, 96, 90

# Either of two BF16 results may be a whole tolerance from the truth.
BF16_PAIR = 2 * TOLERANCES[torch.bfloat16]


def gpt_oss_experts():
    """The module alone, as its package imports the trainer, which needs a newer PyTorch."""
    name = "torchtitan.models.gpt_oss.moe"
    if name not in sys.modules:
        path = Path(torchtitan.__file__).parent / "models/gpt_oss/moe.py"
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def normal(std):
    return partial(torch.nn.init.normal_, std=std)


def layer_config(kind="swiglu", limit=7.0):
    sizes = {"dim": HIDDEN, "num_experts": EXPERTS, "top_k": TOP_K}
    gate = {"gate_param_init": {"weight": normal(HIDDEN**-0.5)}}
    init = dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), normal(HIDDEN**-0.5))
    make_experts = partial(
        config_utils.make_routed_experts_config, **sizes, hidden_dim=WIDTH, param_init=init
    )
    if HAS_INNER_EXPERTS:
        experts = make_experts(comm_backend="standard")
        if kind == "gpt-oss":
            names = "mlp1_weight_EGD", "mlp1_bias_EG", "mlp2_weight_EDF", "mlp2_bias_ED"
            experts.inner_experts = gpt_oss_experts().GptOssGroupedExperts.Config(
                dim=HIDDEN,
                hidden_dim=WIDTH,
                num_experts=EXPERTS,
                swiglu_limit=limit,
                param_init=dict.fromkeys(names, normal(HIDDEN**-0.5)),
            )
        elif kind != "swiglu":
            pytest.skip(f"torchtitan 0.3 has no {kind} experts")
        router = config_utils.make_router_config(**sizes, **gate)
        return config_utils.make_moe_config(
            num_experts=EXPERTS, router=router, routed_experts=experts
        )

    from torchtitan.config.override import derive
    from torchtitan.models.common import RMSNorm, activation

    experts = make_experts(enable_ep=False)
    if kind == "gpt-oss":
        linear = gpt_oss_experts().GptOssGroupedLinear.Config
        init = dict.fromkeys(("weight", "bias"), normal(HIDDEN**-0.5))
        experts.w13 = derive(experts.w13, linear, param_init=init)
        experts.w2 = derive(experts.w2, linear, param_init=init)
        prefix = "swiglu_" if RELEASE < (0, 5) else ""
        clamp = {f"{prefix}alpha": 1.5, f"{prefix}limit": limit}
        experts.activation_fn = activation.ClampedSwiGLU.Config(**clamp)
    elif kind == "limited":
        if RELEASE < (0, 5):
            pytest.skip("LimitedSwiGLU came with torchtitan 0.5")
        experts.activation_fn = activation.LimitedSwiGLU.Config(limit=limit)
    elif kind == "postprocessed":
        experts.output_postprocess = RMSNorm.Config(
            normalized_shape=HIDDEN, param_init={"weight": partial(torch.nn.init.uniform_, a=0.5)}
        )
    router = config_utils.make_router_config(
        **sizes, **gate, score_func=activation.Sigmoid.Config()
    )
    if hasattr(router.gate, "inplace_wgrad_accum"):
        router.gate.inplace_wgrad_accum = False  # or the router refuses to be compiled
    return config_utils.make_moe_config(
        num_experts=EXPERTS, router=router, routed_experts=experts, enable_sp=False
    )


def overridden(config, **keywords):
    config = copy.deepcopy(config)
    assert apply_overrides(OverrideConfig(imports=[(OVERRIDE, keywords)]), config)
    return config


def build(config, device="cpu", dtype=torch.float32):
    """As the trainer does, with the same values each time and on each device."""
    with torch.device("meta"):
        layer = config.build()
    for parameter in layer.parameters():
        parameter.data = parameter.data.to(dtype)
    layer.to_empty(device="cpu")
    torch.manual_seed(0)
    with torch.no_grad():
        layer.init_states()
    return layer.to(device)


def tokens(like, seed):
    shape = (2, TOKENS // 2, HIDDEN) if HAS_INNER_EXPERTS else (TOKENS, HIDDEN)
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(like)


def results(layer, call=None):
    """The output and every gradient."""
    like = next(layer.parameters())
    x = tokens(like, seed=1).requires_grad_()
    layer.zero_grad()
    y = layer(x) if call is None else call(x)
    y.backward(tokens(like, seed=2))
    gradients = {name: p.grad for name, p in layer.named_parameters() if p.requires_grad}
    return {"y": y.detach(), "x": x.grad, **gradients}


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype), name
        pair = (torch.atleast_2d(t.cpu().double()).flatten(0, -2) for t in (actual[name], wanted))
        assert_rows_close(name, *pair, tolerance)


@contextlib.contextmanager
def without_bf16():
    """Both kinds of experts then compute in FP32, on the CPU, where rounding hides no mistake."""
    with mock.patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor):
        yield
