"""transformers' models on moefuse, beside their own eager experts."""

import contextlib
import copy
import math

import peft
import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import moefuse
from hf_models import FAMILIES, draw_tokens, experts_of, loss_and_gradients, make_model
from judge import assert_same_bits
from recorder import Recorder

families = pytest.mark.parametrize("family", FAMILIES)


def compute_type(device):
    return torch.float32 if device.type == "cpu" else torch.bfloat16


@contextlib.contextmanager
def shared_routing(model):
    """Every later run follows the first one's choice of experts, which a last bit could tip."""
    chosen = {}

    def pin(module, arguments):
        x, ids, probs = arguments
        return x, chosen.setdefault(module, ids), probs

    with contextlib.ExitStack() as stack:
        for experts in experts_of(model):
            stack.enter_context(experts.register_forward_pre_hook(pin))
        yield


def by(implementation, model, tokens):
    model.set_experts_implementation(implementation)
    return loss_and_gradients(model, tokens)


def assert_all_close(results, expected, tolerance):
    assert results.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (results[name].dtype, results[name].shape) == (wanted.dtype, wanted.shape)
        error = (results[name].double() - wanted.double()).norm()
        # Some gradients of the other layers all but cancel, and so set no fair scale.
        assert error <= tolerance * wanted.double().norm().clamp_min(1e-3), name


def assert_follows_eager(model, tokens):
    """In FP32 on the CPU. A GPU needs 16 bits, where it must be as close to FP32 as eager is."""
    with shared_routing(model):
        exact = by("eager", model, tokens)
        if tokens.is_cpu:
            assert_all_close(by("moefuse", model, tokens), exact, 2e-5)
            return
        with torch.autocast("cuda", torch.float16):
            eager, ours = by("eager", model, tokens), by("moefuse", model, tokens)
    assert ours.keys() == exact.keys()
    for name, wanted in exact.items():
        limit = 2 * (eager[name] - wanted).norm() + 5e-3 * wanted.norm()
        assert (ours[name] - wanted).norm() <= limit, name


@families
def test_loss_and_gradients_are_those_of_eager(device, family):
    model = make_model(family, device)
    if family == "gpt_oss" and device.type == "cuda":
        for experts in experts_of(model):  # in 16 bits, a few z would round across the clamp
            experts.limit = math.inf
    assert None not in moefuse.hf.describe_gates(model).values()
    assert_follows_eager(model, draw_tokens(device))


@families
def test_the_experts_of_a_bfloat16_model(device, family):
    """On their own, so that both see the same routing, with probs of the family's own type."""
    model, calls = make_model(family, device, torch.bfloat16), []
    experts = experts_of(model)[0]
    with experts.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
        model(draw_tokens(device))

    def results(module, dtype):
        x, ids, probs = (tensor.detach() for tensor in calls[0])
        leaves = x.to(dtype).requires_grad_(), probs.requires_grad_(), *module.parameters()
        y = module(leaves[0], ids, leaves[1])
        assert y.dtype == dtype
        gradients = torch.autograd.grad(y, leaves, x.flip(0).to(dtype))
        return dict(enumerate(result.float() for result in (y, *gradients)))

    ours = results(experts, torch.bfloat16)
    model.set_experts_implementation("eager")
    # A z that rounds across gpt-oss's clamp gains or loses its whole gradient.
    tolerance = 6e-2 if family == "gpt_oss" else 1e-2
    assert_all_close(ours, results(experts.float(), torch.float32), tolerance)


def test_an_unknown_gate_runs_between_grouped_gemms(device):
    model = make_model("qwen3_moe", device, hidden_act="gelu")
    assert set(moefuse.hf.describe_gates(model).values()) == {None}
    assert_follows_eager(model, draw_tokens(device))
    with Recorder() as recorder:
        model.to(compute_type(device))(draw_tokens(device))
    assert recorder.names == ["grouped_linear"] * 4


@pytest.mark.skipif("ergo" not in transformers.CONFIG_MAPPING, reason="needs a newer transformers")
def test_a_model_that_norms_each_experts_result(device):
    model = make_model("ergo", device)
    assert set(moefuse.hf.describe_gates(model).values()) == {None}
    assert_follows_eager(model, draw_tokens(device))


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_norm_comes_between_bias_and_probs_and_adds_nothing_for_skipped_slots(device, has_bias):
    experts = experts_of(make_model("gpt_oss", device, compute_type(device)))[0]
    shifts = torch.randn(4, 64, device=device, requires_grad=True)
    experts.has_bias, experts.has_post_expert_norm = has_bias, True
    experts._apply_gate = lambda z: z[..., ::2].sigmoid() * z[..., 1::2]
    experts._apply_post_expert_norm = lambda y, ids: torch.rms_norm(y.float(), [64]) + shifts[ids]
    x = torch.randn(40, 64, device=device, dtype=compute_type(device), requires_grad=True)
    probs = torch.rand(40, 3, device=device, requires_grad=True)
    ids = torch.randint(-1, 5, (40, 3), device=device)  # both ends skip a slot

    def one_expert(e):
        z = x.float() @ experts.gate_up_proj[e].float() + has_bias * experts.gate_up_proj_bias[e]
        y = experts._apply_gate(z) @ experts.down_proj[e].float()
        y = experts._apply_post_expert_norm(y + has_bias * experts.down_proj_bias[e], e)
        return y * (probs * (ids == e)).sum(1, keepdim=True)

    def results(y):
        leaves = x, probs, shifts, experts.gate_up_proj, experts.down_proj
        return dict(enumerate((y, *torch.autograd.grad(y, leaves, x.detach().flip(0)))))

    expected = results(sum(map(one_expert, range(4))).to(x.dtype))
    assert_all_close(results(experts(x, ids, probs)), expected, 2e-5 if x.is_cpu else 2e-2)


@pytest.mark.parametrize("hidden_act", ["silu", "gelu"], ids=["fused", "unknown"])
@pytest.mark.parametrize("sentinel", [6, -1])
def test_slots_of_other_ranks_are_skipped(hidden_act, sentinel):
    model = make_model("qwen3_moe", hidden_act=hidden_act)
    experts, x = experts_of(model)[0], torch.randn(20, 64)
    ids, probs = torch.randint(6, (20, 3)), torch.rand(20, 3, requires_grad=True)
    is_remote = torch.rand(20, 3) < 0.5
    y = experts(x, ids.masked_fill(is_remote, sentinel), probs)
    assert not torch.autograd.grad(y.sum(), probs)[0][is_remote].any()
    with pytest.raises((ValueError, RuntimeError), match="7"):
        experts(x, ids.masked_fill(is_remote, 7), probs)
    model.set_experts_implementation("eager")
    torch.testing.assert_close(y, experts(x, ids, probs * ~is_remote))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_checkpoints_are_unchanged(tmp_path, device, family):
    dtype, tokens = compute_type(device), draw_tokens(device)
    model = make_model(family, dtype=dtype, implementation="eager")
    model.save_pretrained(tmp_path / "eager")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "eager", experts_implementation="moefuse"
    )
    loaded.save_pretrained(tmp_path / "moefuse")
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "moefuse" / name).read_bytes() == (
            tmp_path / "eager" / name
        ).read_bytes()
    with Recorder() as recorder:
        assert loaded.to(device)(tokens).logits.isfinite().all()
    assert recorder.names == ["moe"] * 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", [None, moefuse.FP8Block()], ids=repr)
def test_gradient_checkpointing(device, recipe, reentrant):
    model, tokens = make_model("gpt_oss", device, torch.bfloat16).train(), draw_tokens(device)

    def forward(**inputs):
        with moefuse.autocast(recipe):
            return model(**inputs)

    expected = loss_and_gradients(model, tokens, forward)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_bits(loss_and_gradients(model, tokens, forward), expected)


@pytest.mark.parametrize(
    ("recipe", "least", "most"),
    [(moefuse.FP8Block(), 0.01, 0.1), (moefuse.MXFP8(), 0.01, 0.1), (moefuse.NVFP4(), 0.1, 0.4)],
    ids=["fp8", "mxfp8", "nvfp4"],
)
def test_autocast_reaches_the_experts(device, recipe, least, most):
    experts = experts_of(make_model("mixtral", device, torch.bfloat16))[0]
    x = torch.randn(50, 64, device=device, dtype=torch.bfloat16)
    routing = torch.randint(4, (50, 2), device=device), torch.rand(50, 2, device=device)
    plain = experts(x, *routing).float()
    with moefuse.autocast(recipe):
        assert least < (experts(x, *routing) - plain).norm() / plain.norm() < most


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3_moe", {}), ("gpt_oss", {}), ("qwen3_moe", {"hidden_act": "gelu"})],
    ids=["qwen3", "gpt-oss", "unknown gate"],
)
def test_a_model_compiles_whole(device, family, changes):
    torch.compiler.reset()
    model = make_model(family, device, compute_type(device), **changes)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for length in (24, 17):
        tokens = draw_tokens(device, length=length)
        expected = loss_and_gradients(model, tokens)
        tolerance = 1e-5 if device.type == "cpu" else 2e-2
        assert_all_close(loss_and_gradients(model, tokens, compiled), expected, tolerance)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(device, family, cache):
    """Each new token is one that eager, given the whole sequence, finds best or all but."""
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    model, prompts = make_model(family, device, dtype).eval(), draw_tokens(device, 2, 5)
    options = {"cache_implementation": cache, "disable_compile": True, "do_sample": False}
    tokens = model.generate(prompts, max_new_tokens=8, **options)
    assert model.get_experts_implementation()[""] == "moefuse"
    model.set_experts_implementation("eager")
    logits = model(tokens).logits[:, 4:-1].float()
    shortfall = logits.amax(-1) - logits.gather(-1, tokens[:, 5:, None])[..., 0]
    assert shortfall.max() <= (1e-5 if device.type == "cpu" else 5e-3)


@pytest.mark.parametrize("on_experts", [False, True], ids=["attention", "experts"])
def test_lora(device, on_experts):
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"] if on_experts else None
    config = peft.LoraConfig(
        r=4,
        target_modules=["q_proj", "v_proj"],
        target_parameters=parameters,
        init_lora_weights=False,
    )
    model = peft.get_peft_model(make_model("qwen3_moe", device), config)
    assert_follows_eager(model, draw_tokens(device))

    with Recorder() as recorder:
        loss_and_gradients(model.to(compute_type(device)), draw_tokens(device))
    wanted = [arguments[2] for operator, arguments in recorder.calls if "backward" in str(operator)]
    assert wanted == [[True, True, False, False, on_experts, False, on_experts]] * 2


def fp8_twins(device, width, block=(128, 128), **options):
    """Experts with FP8 weights as a checkpoint has them, and eager ones with the same values."""
    model = make_model("qwen3_moe", hidden_size=288, moe_intermediate_size=width, **options)
    quantized = copy.deepcopy(model)
    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    replace_with_fp8_linear(quantized, quantization_config=config, pre_quantized=True)
    plain, fp8 = experts_of(model)[0], experts_of(quantized)[0]
    model.set_experts_implementation("eager")

    state = {}
    for name, parts in (("gate_up_proj", 2), ("down_proj", 1)):
        weight = getattr(plain, name).detach()
        data = (weight * 50).to(torch.float8_e4m3fn)
        rows, columns = weight.shape[1] // parts, weight.shape[2]
        down, across = block or (rows, columns)
        scales = (torch.rand(6, parts, -(-rows // down), -(-columns // across)) + 0.5) / 200
        spread = scales.repeat_interleave(down, 2).repeat_interleave(across, 3)
        weight.copy_(data.float() * spread[..., :rows, :columns].flatten(1, 2))
        state |= {name: data, f"{name}_scale_inv": scales.flatten(1, 2)}
    for name, tensor in state.items():
        setattr(fp8, name, torch.nn.Parameter(tensor.to(device), requires_grad=False))
    return fp8, plain.to(device)


@pytest.mark.parametrize("hidden_act", ["silu", "gelu"], ids=["fused", "unknown"])
@pytest.mark.parametrize(
    ("width", "block"), [(256, (128, 128)), (160, (128, 128)), (32, (128, 128)), (256, None)]
)
def test_fp8_experts(device, width, block, hidden_act):
    fp8, plain = fp8_twins(device, width, block, hidden_act=hidden_act)
    x = torch.randn(70, 288, device=device, dtype=torch.bfloat16, requires_grad=True)
    routing = torch.rand(70, 6, device=device).topk(2)[::-1]

    def results(y):
        return {"y": y.float(), "x": torch.autograd.grad(y, x, x.detach().flip(0).to(y))[0]}

    assert_all_close(results(fp8(x, *routing)), results(plain(x.float(), *routing)), 0.07)


def test_fp8_experts_compile(device):
    torch.compiler.reset()
    fp8, _ = fp8_twins(device, 160)
    x = torch.randn(70, 288, device=device, dtype=torch.bfloat16)
    routing = torch.rand(70, 6, device=device).topk(2)[::-1]
    compiled = torch.compile(fp8, fullgraph=True, backend="aot_eager")
    assert compiled(x, *routing).equal(fp8(x, *routing))


@pytest.mark.parametrize("width", [128, 256])
def test_an_fp8_checkpoint_loads_and_generates(monkeypatch, tmp_path, device, width):
    """Only its experts are in FP8: transformers would fetch a kernel for the other layers."""
    if device.type == "cpu":  # where it would dequantize the model
        monkeypatch.setattr(
            FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None
        )
    sizes = {"hidden_size": 256, "moe_intermediate_size": width}
    make_model("qwen3_moe", dtype=torch.bfloat16, **sizes).save_pretrained(tmp_path / "bf16")
    skipped = ["lm_head", "q_proj", "k_proj", "v_proj", "o_proj"]
    config = transformers.FineGrainedFP8Config(modules_to_not_convert=skipped)

    def load(name, **options):
        return transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / name, device_map=device.type, experts_implementation="moefuse", **options
        )

    load("bf16", quantization_config=config).save_pretrained(tmp_path / "fp8")
    model, tokens = load("fp8"), draw_tokens(device)
    assert experts_of(model)[0].down_proj.dtype == torch.float8_e4m3fn
    ours, expected = (own(tokens).logits.float() for own in (model, load("bf16")))
    assert ((ours - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.15
    assert model.generate(tokens, max_new_tokens=3, do_sample=False).shape == (3, 27)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_size": (64, 64)}, r"weight_block_size: expected \(128, 128\) or None, got \(64"),
        ({"activation_scheme": "static"}, "activation_scheme: expected 'dynamic', got 'static'"),
    ],
)
def test_other_fp8_checkpoints_are_refused(change, message):
    fp8, _ = fp8_twins("cpu", 32)
    vars(fp8).update(change)
    with pytest.raises(ValueError, match=message):
        fp8(torch.randn(1, 288), torch.tensor([[0]]), torch.ones(1, 1))
