"""Which gates of transformers are fused, and that no other is."""

import importlib
import inspect
import math
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

import moefuse
import moefuse.hf


def make_experts(gate=None, act_fn=F.silu, flags=None, **attributes):
    """Without an eager form of its own, but `batched_mm` calls the gate as it is."""

    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 3, act_fn
            for name, value in attributes.items():
                setattr(self, name, value)

    if gate is not None:
        Experts._apply_gate = gate
    config = transformers.PreTrainedConfig(experts_implementation="moefuse", limit=3.0)
    experts = use_experts_implementation(Experts, **flags or {})(config)
    torch.manual_seed(0)
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    for name, shape in ((first, (48 if experts.has_gate else 24, 16)), ("down_proj", (16, 24))):
        stored = shape[::-1] if experts.is_transposed else shape
        setattr(experts, name, torch.nn.Parameter(torch.randn(3, *stored)))
        setattr(experts, f"{name}_bias", torch.nn.Parameter(torch.randn(3, shape[0])))
    return experts


def gate_of(experts):
    return moefuse.hf.describe_gates(experts)[""]


def assert_follows_batched_mm(experts, forward=None):
    x, probs = torch.randn(30, 16, requires_grad=True), torch.rand(30, 2, requires_grad=True)
    ids, leaves = torch.randint(3, (30, 2)), [x, probs, *experts.parameters()]

    def results(implementation, run):
        experts.config._experts_implementation = implementation
        y = run(x, ids, probs)
        return y, *torch.autograd.grad(y.square().sum(), leaves, materialize_grads=True)

    expected = results("batched_mm", experts)
    for ours, wanted in zip(
        results("moefuse", experts if forward is None else forward), expected, strict=True
    ):
        assert (ours - wanted).norm() <= 1e-5 * wanted.norm()


def halves(combine):
    return lambda self, z: combine(self, *z.chunk(2, dim=-1))


@halves
def clamped(self, gate, up):
    return F.silu(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    "form", ["halves", "interleaved", "no gate", "unknown", "unknown, no gate"]
)
def test_every_layout(form, is_transposed, has_bias):
    options, expected = {
        "halves": ({}, moefuse.SwiGLU()),
        "interleaved": ({"gate": lambda _, z: F.silu(z[:, ::2]) * z[:, 1::2]}, moefuse.SwiGLU(1)),
        "no gate": ({"act_fn": ACT2FN["relu2"]}, moefuse.ReLU2()),
        "unknown": ({"act_fn": F.relu}, None),
        "unknown, no gate": ({}, None),
    }[form]
    flags = {
        "has_bias": has_bias,
        "is_transposed": is_transposed,
        "has_gate": "no gate" not in form,
    }
    experts = make_experts(flags=flags, **options)
    assert gate_of(experts) == expected
    assert_follows_batched_mm(experts)


def test_transformers_has_no_option_that_the_adapter_would_ignore():
    options = set(inspect.signature(use_experts_implementation).parameters)
    assert options - {"experts_class", "experts_interface"} <= {
        *("is_concatenated", "is_transposed", "has_bias", "has_gate", "has_post_expert_norm")
    }


@pytest.mark.parametrize("name", sorted(ACT2FN))
def test_every_activation_of_transformers(name):
    expected = {
        **dict.fromkeys(["silu", "swish"], moefuse.SwiGLU()),
        **dict.fromkeys(
            ["gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"],
            moefuse.GeGLU(),
        ),
        "quick_gelu": moefuse.ClampedGeGLU(math.inf, 1.702, 0.0),
    }
    experts = make_experts(act_fn=ACT2FN[name].float())
    assert gate_of(experts) == expected.get(name)
    assert_follows_batched_mm(experts)


def own_gates():
    """Every class in transformers that has one."""
    for path in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        if "def _apply_gate" in path.read_text(encoding="utf-8"):
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            for kind in vars(module).values():
                if isinstance(kind, type) and "_apply_gate" in vars(kind):
                    yield path.parent.name, kind._apply_gate


def soft_capped(gate, up):
    return gate.tanh() * gate.sigmoid() * up.tanh()


def test_the_gates_of_real_models():
    values = {"limit": 7.0, "swiglu_limit": 7.0, "alpha": 1.702, "swiglu_alpha": 1.702}
    found = {}
    for family, gate in own_gates():
        act_fn = soft_capped if family.startswith("inkling2") else F.silu
        experts = make_experts(gate, act_fn, **values)
        found[family] = gate_of(experts)
        assert_follows_batched_mm(experts)
    assert found["gpt_oss"] == moefuse.ClampedGeGLU(interleave=1)
    assert found["minimax_m3_vl"] == moefuse.ClampedGeGLU()
    assert found["deepseek_v4"] == moefuse.ClampedGeGLU(7.0, 1.0, 0.0)
    assert found["step3p7"] is None  # which clamps after SiLU


@pytest.mark.parametrize(
    "combine",
    [
        lambda self, gate, up: F.silu(up) * gate,
        lambda self, gate, up: F.silu(gate) * up * 1.0001,
        lambda self, gate, up: (F.silu(gate) * up).clamp(-1e4, 1e4),
        lambda self, gate, up: F.silu(gate) * up.clamp(-5, 5),
        lambda self, gate, up: F.silu(gate) * up.flip(-1),
        lambda self, gate, up: F.silu(gate) * up.detach(),
        lambda self, gate, up: F.silu(gate) * up * self.gain,
        lambda self, gate, up: F.silu(gate) * up * getattr(self, "gain", 1),
        lambda self, gate, up: F.silu(gate) * up * (1 + isinstance(self, torch.nn.Module)),
    ],
    ids=[
        *("swapped", "scaled", "far clamp", "one clamp", "mixed columns", "other gradient"),
        *("parameter", "optional parameter", "by class"),
    ],
)
def test_what_is_nearly_a_known_gate_is_not_guessed(combine):
    experts = make_experts(halves(combine), gain=torch.nn.Parameter(torch.ones(())))
    assert gate_of(experts) is None
    assert_follows_batched_mm(experts)


def test_a_gate_that_changes_is_seen_anew():
    experts = make_experts(clamped, limit=2.5)
    assert gate_of(experts) == moefuse.ClampedGeGLU(2.5, 1.0, 0.0)
    experts.limit = 0.75
    assert gate_of(experts) == moefuse.ClampedGeGLU(0.75, 1.0, 0.0)
    type(experts)._apply_gate = halves(lambda self, gate, up: self.act_fn(gate) * up)
    assert gate_of(experts) == moefuse.SwiGLU()
    experts._apply_gate = types.MethodType(halves(lambda _, gate, up: gate * up), experts)
    assert gate_of(experts) is None
    assert_follows_batched_mm(experts)


def test_a_gate_may_read_the_config():
    experts = make_experts(lambda self, z: clamped(self.config, z))
    assert gate_of(experts) == moefuse.ClampedGeGLU(3.0, 1.0, 0.0)
    experts.config.limit = 5
    assert gate_of(experts) == moefuse.ClampedGeGLU(5.0, 1.0, 0.0)


def test_a_hook_on_the_activation_still_runs():
    experts = make_experts(act_fn=torch.nn.SiLU())
    assert gate_of(experts) == moefuse.SwiGLU()
    experts.act_fn.register_forward_hook(lambda _module, _inputs, output: 2 * output)
    assert_follows_batched_mm(experts)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("act_fn", ["silu", "gelu_pytorch_tanh"])
def test_compiled_code_is_not_shared_by_other_gates(act_fn, dynamic):
    torch.compiler.reset()
    experts = make_experts(clamped if act_fn == "silu" else None, ACT2FN[act_fn])
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for limit in (1.0, 2.0, 3.0, 4.0):
        experts.limit = limit
        assert_follows_batched_mm(experts, compiled)


@pytest.mark.parametrize(
    "context", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_do_not_matter(context):
    experts = make_experts(clamped, limit=2.5)
    with context(), torch.device("meta"):
        assert gate_of(experts) == moefuse.ClampedGeGLU(2.5, 1.0, 0.0)
