"""moefuse.torchtitan in torchtitan's own MoE layer, against torchtitan's own experts."""

import importlib
import json
import sys
from dataclasses import dataclass

import pytest
import torch

import moefuse
from judge import TOLERANCES, assert_same_bits
from recorder import Recorder

torchtitan = pytest.importorskip("torchtitan")

from torchtitan.config.override import derive, parse_cli_imports  # noqa: E402
from torchtitan.models.common.moe import RoutedExperts  # noqa: E402

import torchtitan_layers as layers  # noqa: E402
from moefuse.torchtitan import FusedExperts, fused_experts  # noqa: E402
from torchtitan_layers import assert_close, build, layer_config, overridden, results  # noqa: E402

if layers.HAS_INNER_EXPERTS:
    from torchtitan.models.common import token_dispatcher
else:
    import torch_remat
    from torchtitan.models.common.moe import token_dispatcher

KINDS = ["swiglu", "gpt-oss", "limited", "postprocessed"]
FP32 = TOLERANCES[torch.float32]
SPARE = 5

only_inner_experts = pytest.mark.skipif(not layers.HAS_INNER_EXPERTS, reason="needs torchtitan 0.3")
only_linears = pytest.mark.skipif(layers.HAS_INNER_EXPERTS, reason="needs torchtitan 0.4")
pytestmark = pytest.mark.filterwarnings("ignore:In CPU autocast")  # by the router of 0.3


class WithoutSpareRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        return rows[:-SPARE].clone()

    @staticmethod
    def backward(ctx, gradient):
        return with_spare_rows(gradient)


def without_spare_rows(rows):
    if not layers.HAS_INNER_EXPERTS:
        torch_remat.recompute_needs_tensor(rows)
    return WithoutSpareRows.apply(rows)


def with_spare_rows(rows):
    return torch.cat([rows, rows.new_full((SPARE, *rows.shape[1:]), torch.nan)])


class PaddingDispatcher(token_dispatcher.LocalTokenDispatcher):
    """Like a dispatcher of fixed capacity, it writes neither its spare rows nor their gradient."""

    @dataclass(kw_only=True, slots=True)
    class Config(token_dispatcher.LocalTokenDispatcher.Config):
        pass

    def dispatch(self, *arguments):
        rows, counts, metadata = super().dispatch(*arguments)
        return with_spare_rows(rows), counts, metadata

    def combine(self, rows, metadata, x):
        return super().combine(without_spare_rows(rows), metadata, x)


class ScoringDispatcher(PaddingDispatcher):
    """Like DeepEP and HybridEP, it hands the scores to the experts, and only sums their outputs."""

    @dataclass(kw_only=True, slots=True)
    class Config(PaddingDispatcher.Config):
        pass

    def dispatch(self, *arguments):
        rows, counts, local = super().dispatch(*arguments)
        scores = with_spare_rows(local.topk_scores_experts_sorted_N)
        return rows, counts, token_dispatcher.EPDispatchMetadata(state=local, scores_R=scores)

    def combine(self, rows, metadata, x):
        tokens = metadata.state.token_indices_experts_sorted_N
        return torch.zeros_like(x).index_add(0, tokens, without_spare_rows(rows))


@pytest.fixture(params=["stock", "padding", "scoring"])
def fuse(request):
    """Overrides a layer's experts, and gives them each kind of dispatcher."""
    if request.param == "scoring" and layers.RELEASE < (0, 5):
        pytest.skip("experts apply scores from torchtitan 0.5 on")
    dispatcher = {"padding": PaddingDispatcher, "scoring": ScoringDispatcher}.get(request.param)

    def apply(config, **keywords):
        config = overridden(config, **keywords)
        if dispatcher is not None:
            experts = config.routed_experts
            experts.token_dispatcher = derive(experts.token_dispatcher, dispatcher.Config)
        return config

    return apply


def operators(layer, call=None):
    with Recorder() as recorder:
        results(layer, call)
    return recorder.names


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("parameters", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_layer_matches_stock_experts(device, fuse, kind, parameters):
    if (kind, parameters) == ("gpt-oss", torch.float32) and layers.HAS_INNER_EXPERTS:
        pytest.skip("the stock gpt-oss experts of torchtitan 0.3 fail on FP32 tokens")
    config = layer_config(kind)
    expected = results(build(config, device, parameters))
    assert_close(results(build(fuse(config), device, parameters)), expected, layers.BF16_PAIR)


@pytest.mark.parametrize("kind", KINDS)
def test_layer_is_the_same_function_with_clamps_at_work(fuse, kind):
    config = layer_config(kind, limit=0.75)
    with layers.without_bf16():
        assert_close(results(build(fuse(config))), results(build(config)), FP32)


@pytest.mark.parametrize("kind", ["swiglu", "gpt-oss"])
def test_one_operator_reads_the_parameters_in_place(device, kind):
    layer = build(overridden(layer_config(kind)), device, torch.bfloat16)
    with Recorder() as recorder:
        results(layer)
    assert recorder.names == ["moe", "moe_backward"]
    arguments = torch.utils._pytree.tree_leaves(recorder.calls[0][1])
    read = {argument.data_ptr() for argument in arguments if torch.is_tensor(argument)}
    assert {parameter.data_ptr() for parameter in layer.routed_experts.parameters()} <= read


def test_fp32_layer_computes_in_bf16(device, fuse):
    with Recorder() as recorder:
        y = results(build(fuse(layer_config()), device))["y"]
    dy = recorder.calls[1][1][0]
    assert (y.dtype, dy.dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoint_initialization_and_sharding_are_unchanged(kind):
    config = layer_config(kind)
    stock, fused = build(config), build(overridden(config))
    assert type(fused.routed_experts) is FusedExperts
    assert list(fused.state_dict()) == list(stock.state_dict())
    assert_same_bits(fused.state_dict(), stock.state_dict())

    config.routed_experts.sharding_config = sharding = object()
    assert fused_experts(config.routed_experts).sharding_config is sharding


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("fp8", moefuse.FP8Block()), ("mxfp8", moefuse.MXFP8()), ("nvfp4", moefuse.NVFP4())],
)
def test_recipe_by_name_or_value(device, fuse, name, recipe):
    def run(**keywords):
        return results(build(fuse(layer_config(), **keywords), device, torch.bfloat16))

    ((_, keywords),) = parse_cli_imports([f"{layers.OVERRIDE}={json.dumps({'recipe': name})}"])
    with moefuse.autocast(recipe):
        expected = run()
    assert_same_bits(run(**keywords), expected)
    assert_same_bits(run(recipe=recipe), expected)
    assert not torch.equal(run()["y"], expected["y"])


def test_config_with_a_recipe_can_be_logged():
    config = fused_experts(layer_config().routed_experts, recipe="fp8")
    assert config.to_dict()["recipe"] == {"power_of_two": True}


@pytest.mark.parametrize("kind", ["swiglu", "gpt-oss"])
def test_compiles_as_a_full_graph(device, fuse, kind):
    torch.compiler.reset()
    layer = build(fuse(layer_config(kind)), device)  # in BF16, rounding could reroute a token
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    assert_close(results(layer, compiled), results(layer), layers.BF16_PAIR)


def test_cuda_graph_follows_new_tokens(gpu):
    layer = build(overridden(layer_config()), gpu, torch.bfloat16)
    like = next(layer.parameters())
    x, dy = layers.tokens(like, seed=3).requires_grad_(), layers.tokens(like, seed=2)

    def step():
        y = layer(x)
        gradients = torch.autograd.grad(y, [x, *layer.routed_experts.parameters()], dy)
        return dict(enumerate([y.detach(), *gradients]))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    # Deterministic mode gives the router a scatter that waits for the host.
    torch.use_deterministic_algorithms(False)
    try:
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        x.detach().copy_(layers.tokens(like, seed=4))
        graph.replay()
        assert_close(captured, step(), TOLERANCES[torch.bfloat16])
    finally:
        torch.use_deterministic_algorithms(True, warn_only=True)


def as_model(layer):
    """Checkpointing policies look for blocks in `layers`."""
    return torch.nn.ModuleDict({"layers": torch.nn.ModuleDict({"0": layer})})


@only_inner_experts
@pytest.mark.parametrize(("policy", "runs"), [("full", 2), ("selective", 2), ("saving", 1)])
def test_activation_checkpointing(device, fuse, policy, runs):
    from torchtitan.distributed.activation_checkpoint import FullAC, SelectiveAC

    class SavingAC(SelectiveAC):
        @dataclass(kw_only=True, slots=True)
        class Config(SelectiveAC.Config):
            pass

        def get_save_ops(self):
            ours = {torch.ops.moefuse.moe.default, torch.ops.moefuse.grouped_mlp.default}
            return super().get_save_ops() | ours

    layer = build(fuse(layer_config()), device, torch.bfloat16)
    expected, model = results(layer), as_model(layer)
    policy = {"full": FullAC, "selective": SelectiveAC, "saving": SavingAC}[policy]
    policy.Config().build(dump_folder="").apply(model)
    assert_same_bits(results(layer, model.layers["0"]), expected)
    assert len(operators(layer, model.layers["0"])) == runs + 1


@only_linears
@pytest.mark.parametrize("kind", ["gpt-oss", "postprocessed"])
@pytest.mark.parametrize(("policy", "runs"), [("full", 2), ("default", 2), ("all", 1), ("w13", 1)])
def test_activation_remat_follows_the_policy_of_w13(device, fuse, kind, policy, runs):
    from torchtitan.distributed import activation_remat as remat

    layer = build(fuse(layer_config(kind)), device, torch.bfloat16)
    expected = results(layer)
    policies = {
        "full": remat.FullActivationRematConfig(),
        "default": remat.DefaultActivationRematConfig(),
        "all": remat.ActivationRematConfig(save_regions=["*"]),
        "w13": remat.ActivationRematConfig(save_regions=["routed_experts.w13.grouped_mm"]),
    }
    policies[policy].apply(as_model(layer))
    assert_same_bits(results(layer), expected)
    assert len(operators(layer)) == runs + 1


@only_linears
def test_takes_the_fused_swiglu_of_torchtitan():
    swiglu = pytest.importorskip("torchtitan_recipes.overrides.fused_swiglu")
    config = layer_config()
    expected = results(build(overridden(config)))
    config.routed_experts.activation_fn = swiglu.FusedSwiGLU.Config()
    assert_same_bits(results(build(overridden(config))), expected)


def test_experts_that_lora_freezes_stay_frozen(fuse):
    home = "components" if layers.HAS_INNER_EXPERTS else "config.transform"
    lora = pytest.importorskip(f"torchtitan.{home}.lora", exc_type=ImportError)
    config = layer_config()
    for name in ["inner_experts"] if layers.HAS_INNER_EXPERTS else ["w13", "w2"]:
        child = getattr(config.routed_experts, name)
        setattr(config.routed_experts, name, lora._make_frozen_config(child))
    config.routed_experts = lora._make_frozen_config(config.routed_experts)

    actual = results(build(fuse(config)))
    assert list(actual) == ["y", "x", "router.gate.weight"]
    assert_close(actual, results(build(config)), layers.BF16_PAIR)


def subclass_of(config):
    """As quantization and LoRA make them."""

    class Variant(config._owner):
        @dataclass(kw_only=True, slots=True)
        class Config(type(config)):
            pass

    return derive(config, Variant.Config)


@pytest.mark.parametrize(
    "name", ["inner_experts"] if layers.HAS_INNER_EXPERTS else ["w13", "w2", "activation_fn"]
)
@pytest.mark.parametrize("when", ["before", "after"])
def test_refuses_a_variant_of_a_child(name, when):
    config = layer_config() if when == "before" else overridden(layer_config())
    experts = config.routed_experts
    setattr(experts, name, subclass_of(getattr(experts, name)))
    with pytest.raises(TypeError, match=rf"{name}: expected torchtitan's \w+ or .*, got .*Variant"):
        overridden(config) if when == "before" else config.build()


def test_refuses_a_variant_of_the_experts():
    config = layer_config()
    config.routed_experts = subclass_of(config.routed_experts)
    assert isinstance(config.routed_experts, RoutedExperts.Config)
    with pytest.raises(TypeError, match=r"routed_experts: expected .*, got .*Variant"):
        overridden(config)


@only_linears
def test_refuses_lora_and_unknown_activations():
    from torchtitan.models.common import activation, lora

    config = layer_config()
    config.routed_experts.activation_fn = activation.SiTUGLU.Config()
    with pytest.raises(TypeError, match=r"activation_fn: expected .*, got .*SiTUGLU"):
        overridden(config)

    config = layer_config()
    w2 = config.routed_experts.w2
    adapted = lora.get_lora_grouped_linear(w2._owner).Config
    options = {"shared_factor": None} if layers.RELEASE >= (0, 5) else {}
    config.routed_experts.w2 = derive(w2, adapted, rank=8, alpha=16.0, **options)
    with pytest.raises(TypeError, match=r"w2: expected .*, got .*LoRA"):
        overridden(config)


def test_refuses_unknown_recipes():
    with pytest.raises(ValueError, match=r"recipe: expected one of .*'mxfp8'.*, got 'int4'"):
        overridden(layer_config(), recipe="int4")
    with pytest.raises(TypeError, match=r"recipe: expected .*, got 8"):
        overridden(layer_config(), recipe=8)


@pytest.mark.parametrize("version", ["0.2.2", "0.6.0", "0.30.0"])
def test_refuses_other_releases(monkeypatch, version):
    monkeypatch.setattr(torchtitan, "__version__", version)
    monkeypatch.delitem(sys.modules, "moefuse.torchtitan")
    with pytest.raises(ImportError, match=f"torchtitan: expected version .*, got {version}"):
        importlib.import_module("moefuse.torchtitan")
