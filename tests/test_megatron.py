"""moefuse.megatron within Megatron-Core. The reference is Megatron's own SequentialMLP, in FP32 and
in a single process. The functions marked `in_megatron` run on the ranks."""

import re
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("megatron.core")

from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.spec_utils import ModuleSpec

import megatron_models as models
import moefuse
from judge import TOLERANCES, assert_rows_close, assert_same_bits
from megatron_models import EXPERTS, HIDDEN, WIDTH, Setup, in_megatron
from moefuse.megatron import GroupedExperts, replace_experts

BIASES = {"add_bias_linear": True}
ALLGATHER = {"moe_token_dispatcher_type": "allgather"}
COUNTS = [40, 0, 3, 17, 1, 0, 64, 35]


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def setup(request, device):
    if device.type == "cuda" and request.param == torch.float32:
        pytest.skip("a GPU computes in 16 bits")
    return Setup(device.type, request.param)


@pytest.fixture
def bf16(device):
    return Setup(device.type, torch.bfloat16)


def assert_close(results, expected, dtype):
    assert results.keys() == expected.keys()
    for name, result in results.items():
        # Each expert's gradient by itself, so that an idle one must be exactly zero.
        pairs = zip(result, expected[name], strict=True)
        for index, pair in enumerate(pairs if "linear" in name else [(result, expected[name])]):
            assert_rows_close(f"{name} {index}", *torch.atleast_2d(pair), TOLERANCES[dtype])


def on_host(tensor):
    return tensor.detach().float().cpu().flatten(0, -2)


# ---- Results and gradients of a layer ----


@in_megatron
def run_layer(setup, ours=True, idle_experts=0):
    layer = models.filled_layer(setup, ours, idle_experts)
    x, dy = models.tokens(setup)
    y, _ = layer(x.requires_grad_())
    y.backward(dy)
    results = {"y": on_host(y), "x": on_host(x.grad), "router": on_host(layer.router.weight.grad)}
    return results | models.gradients(layer.experts), ours and layer.experts.fusion_report().fused


def merged(results_by_rank):
    return {
        name: (torch.cat if name in ("y", "x") else sum)([each[name] for each in results_by_rank])
        for name in results_by_rank[0]
    }


def reference(on_ranks, setup, idle_experts=0):
    alone = Setup(setup.device, options=setup.options)
    return on_ranks(1, run_layer, alone, False, idle_experts)[0][0]


def check_layer(on_ranks, ranks, setup, is_fused=True, idle_experts=0):
    results, fused = zip(*on_ranks(ranks, run_layer, setup, True, idle_experts), strict=True)
    assert set(fused) == {is_fused}
    assert_close(merged(results), reference(on_ranks, setup, idle_experts), setup.dtype)


CLAMP = {"activation_func_clamp_value": 1.125}
NO_GATE = {"gated_linear_unit": False}
SOFT_CLAMP = {"activation_func_tanh_clamp_scale": 2.0}
ON_INPUT = {"moe_apply_probs_on_input": True, "moe_router_topk": 1, "moe_router_pre_softmax": True}
FUSED = {
    "swiglu": {},
    "biases": BIASES,
    "allgather": ALLGATHER,
    "clamped swiglu": CLAMP,
    "swiglu with offset": {"glu_linear_offset": 0.5},
    "gpt-oss": {"activation_func": "quick_gelu", "glu_linear_offset": 1.0, **CLAMP, **BIASES},
    "quick geglu": {"activation_func": "other_quick_gelu"},
    "fast geglu": {"activation_func": "fast_gelu"},
    "tanh geglu": {"activation_func": "tanh_gelu"},
    "squared relu": {"activation_func": "squared_relu", **NO_GATE},
    "recomputed": {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
}
UNFUSED = {
    "exact geglu": {"activation_func": "gelu", **BIASES},
    "exact gelu": {"activation_func": "gelu", **NO_GATE},
    "clamped tanh geglu": {"activation_func": "tanh_gelu", "glu_linear_offset": 0.5, **CLAMP},
    "gated squared relu": {"activation_func": "squared_relu"},
    "situ": {"activation_func_tanh_clamp_scale_linear": 3.0, **SOFT_CLAMP},
    "soft squared relu": {"activation_func": "squared_relu", **NO_GATE, **SOFT_CLAMP},
}


@pytest.mark.parametrize("case", FUSED | UNFUSED)
def test_layer_equals_megatrons(on_ranks, setup, case):
    check_layer(on_ranks, 1, setup.but(options=(FUSED | UNFUSED)[case]), is_fused=case in FUSED)


@pytest.mark.parametrize(("run", "is_fused"), [(1, True), (32, True), (4, False)])
def test_interleaved_gate(on_ranks, setup, run, is_fused):
    interleaved = setup.but(options=BIASES, unchecked={"moe_mlp_glu_interleave_size": run})
    check_layer(on_ranks, 1, interleaved, is_fused)


LAYOUTS = {
    "ep2": (2, {"ep": 2, "options": BIASES}),
    "ep2 allgather": (2, {"ep": 2, "options": ALLGATHER}),
    "ep4": (4, {"ep": 4}),
    "ep2 dp2": (4, {"ep": 2, "options": BIASES}),
    # Gloo cannot gather unequal parts, which the all-to-all dispatcher does over expert TP.
    "ep2 etp2": (4, {"ep": 2, "tp": 2, "etp": 2, "options": ALLGATHER}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_equal_a_single_process(on_ranks, setup, layout):
    ranks, changes = LAYOUTS[layout]
    check_layer(on_ranks, ranks, setup.but(**changes))


@pytest.mark.parametrize("case", ["biases", "allgather", "exact geglu"])
def test_a_rank_without_rows(on_ranks, setup, case):
    two = setup.but(ep=2, options=(FUSED | UNFUSED)[case])
    check_layer(on_ranks, 2, two, is_fused=case in FUSED, idle_experts=EXPERTS // 2)


# ---- The experts called alone ----


def rows_for(setup, width=HIDDEN):
    """x, counts, probs and dy. The probs are powers of two, so that they scale x exactly."""
    x, dy = (draw(8, sum(COUNTS), width) for draw in (models.coarse, models.normal))
    x, dy = (values.to(setup.device, setup.dtype) for values in (x, dy))
    probs = (models.coarse(9, sum(COUNTS)) - 1).exp2().to(setup.device)
    return x.requires_grad_(), torch.tensor(COUNTS), probs.requires_grad_(), dy


def filled_experts(setup, builder=GroupedExperts):
    groups = ProcessGroupCollection.use_mpu_process_groups()
    experts = builder(EXPERTS, setup.config(), pg_collection=groups, name="experts")
    models.fill(experts)
    return experts


@in_megatron
def run_experts(setup, ours):
    builder = GroupedExperts if ours else LocalSpecProvider().grouped_mlp_modules(False)
    experts = filled_experts(setup, builder)
    x, counts, probs, dy = rows_for(setup, experts.config.moe_latent_size or HIDDEN)
    y, _ = experts(x, counts, probs)
    y.backward(dy)
    results = {"y": on_host(y), "x": on_host(x.grad), "probs": on_host(probs.grad[None])}
    return results | models.gradients(experts)


ALONE = {
    "latent": {"moe_latent_size": 32, **BIASES},  # MoELayer's projections need Transformer Engine
    "probs on input": ON_INPUT | BIASES,
    "probs on input, unfused": ON_INPUT | UNFUSED["exact geglu"],
}


@pytest.mark.parametrize("case", ALONE)
def test_experts_equal_megatrons(on_ranks, setup, case):
    (results,) = on_ranks(1, run_experts, setup.but(options=ALONE[case]), True)
    (expected,) = on_ranks(1, run_experts, Setup(setup.device, options=ALONE[case]), False)
    assert_close(results, expected, setup.dtype)


@in_megatron
def check_recipe(setup, recipe, context):
    experts, (x, counts, probs, dy) = filled_experts(setup), rows_for(setup)
    w1, w2 = (list(linear.parameters()) for linear in (experts.linear_fc1, experts.linear_fc2))

    def results(function):
        torch.manual_seed(0)  # for stochastic rounding
        y = function()
        return dict(enumerate([y, *torch.autograd.grad(y, [x, probs, *w1, *w2], dy)]))

    with context:
        ours = results(lambda: experts(x, counts, probs)[0])
        assert experts.fusion_report().stages[0].recipe == recipe
    mlp = partial(moefuse.grouped_mlp, x, w1, w2, counts, probs)
    assert_same_bits(ours, results(partial(mlp, recipe=recipe)))
    assert not ours[0].equal(mlp())


@pytest.mark.parametrize(
    ("options", "recipe"),
    [
        ({"fp8": "e4m3", "fp8_recipe": "blockwise"}, moefuse.FP8Block()),
        ({"fp8": "e4m3", "fp8_recipe": "mxfp8"}, moefuse.MXFP8()),
        ({"fp4": "e2m1"}, moefuse.NVFP4()),
    ],
)
def test_recipe_of_the_config(on_ranks, bf16, options, recipe):
    on_ranks(1, check_recipe, bf16.but(unchecked=options), recipe, nullcontext())


def test_recipe_of_autocast(on_ranks, bf16):
    recipe = moefuse.FP8Block(power_of_two=False)
    on_ranks(1, check_recipe, bf16, recipe, moefuse.autocast(recipe))


@in_megatron
def check_buffers(setup):
    experts, (x, counts, probs, dy) = filled_experts(setup), rows_for(setup)
    expected, _ = experts(x, counts, probs)
    (dx,) = torch.autograd.grad(expected, x, dy)
    output, grad_input = torch.empty_like(dy), torch.empty_like(dy)
    y, _ = experts(
        x, counts.to(x.device), probs.double(), output_buffer=output, grad_input_buffer=grad_input
    )
    y.backward(dy)
    assert y.data_ptr() == output.data_ptr()
    assert output.equal(expected)
    assert grad_input.equal(dx)

    on_input = filled_experts(setup.but(options=ON_INPUT))
    with pytest.raises(ValueError, match="grad_input_buffer: expected none"):
        on_input(x, counts, probs, grad_input_buffer=grad_input)


def test_buffers_with_counts_on_the_device_and_fp64_probs(on_ranks, bf16):
    on_ranks(1, check_buffers, bf16)


@in_megatron
def check_changes_to_the_linears(setup):
    experts, (x, counts, probs, _) = filled_experts(setup), rows_for(setup)
    original = experts(x, counts, probs)[0]
    hook = experts.linear_fc2.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0], counts))
    assert "has hooks" in experts.fusion_report().stages[0].reason
    torch.testing.assert_close(experts(x, counts, probs)[0], 2 * original)
    hook.remove()

    experts.linear_fc2 = filled_experts(setup).linear_fc2
    for weight in experts.linear_fc2.parameters():
        weight.data.neg_()
    torch.testing.assert_close(experts(x, counts, probs)[0], -original)
    experts.linear_fc2 = torch.nn.Sequential(experts.linear_fc2)
    with pytest.raises(TypeError, match="linear_fc2: expected an ExpertLinear, got Sequential"):
        experts(x, counts, probs)


def test_hooks_and_new_linears_are_never_skipped(on_ranks):
    on_ranks(1, check_changes_to_the_linears, Setup())


# ---- Megatron's DistributedDataParallel ----


@in_megatron
def run_ddp(setup, idle_experts):
    """Two steps of two microbatches, so that anything left over from the first would show."""
    layer = models.filled_layer(setup, idle_experts=idle_experts)
    config, weight = layer.config, layer.experts.linear_fc1.weight0
    by_caller = config.delay_wgrad_compute
    ddp_config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=True,
        bucket_size=HIDDEN * WIDTH,
        delay_wgrad_compute=by_caller or config.overlap_dispatch_backward_with_experts_wgrad,
    )
    ddp = DistributedDataParallel(config, ddp_config, layer)
    microbatches = list(zip(*(values.chunk(2) for values in models.tokens(setup)), strict=True))
    for _ in range(2):
        ddp.zero_grad_buffer()
        for (x, dy), context in zip(microbatches, (ddp.no_sync(), nullcontext()), strict=True):
            with context:
                before = weight.main_grad.clone()
                ddp(x.clone().requires_grad_())[0].backward(dy)
                if by_caller:
                    assert weight.main_grad.equal(before)
                    assert weight.skip_backward_post_hook
                    layer.backward_dw()
        ddp.finish_grad_sync()
        assert all(parameter.grad is None for parameter in layer.parameters())
    assert weight.grad_added_to_main_grad == config.gradient_accumulation_fusion
    return models.gradients(layer.experts, "main_grad")


def check_ddp(on_ranks, ranks, setup, fusion, delay, idle_experts=1):
    unchecked = {"gradient_accumulation_fusion": fusion} | ({delay: True} if delay else {})
    by_rank = on_ranks(ranks, run_ddp, setup.but(unchecked=unchecked), idle_experts)
    expected = reference(on_ranks, setup, idle_experts)
    # DDP averages over the ranks. Each `ep` of them in a row hold one replica of the experts.
    for first in range(0, ranks, setup.ep):
        replica = merged(by_rank[first : first + setup.ep])
        results = {name: gradient * ranks for name, gradient in replica.items()}
        assert_close(results, {name: expected[name] for name in results}, setup.dtype)


ddp_modes = pytest.mark.parametrize(
    ("fusion", "delay"),
    [
        (fusion, delay)
        for delay in (None, "delay_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad")
        for fusion in (False, True)
    ],
)


@ddp_modes
def test_main_grad(on_ranks, bf16, fusion, delay):
    check_ddp(on_ranks, 1, bf16.but(options=BIASES), fusion, delay)


@ddp_modes
def test_main_grad_is_reduced_over_replicas(on_ranks, fusion, delay):
    """On the CPU, as Gloo lacks DDP's coalesced collectives on a GPU. Two ranks have no rows."""
    check_ddp(on_ranks, 4, Setup(ep=2, options=BIASES), fusion, delay, idle_experts=EXPERTS // 2)


def test_main_grad_without_expert_parallelism(on_ranks):
    check_ddp(on_ranks, 2, Setup(options=UNFUSED["exact geglu"]), True, "delay_wgrad_compute")


@in_megatron
def check_delay_is_allowed(setup):
    assert setup.layer().experts.linear_fc2.need_backward_dw()


def test_megatron_allows_the_delay_without_transformer_engine(on_ranks):
    options = {"delay_wgrad_compute": True, "overlap_moe_expert_parallel_comm": True}
    on_ranks(2, check_delay_is_allowed, Setup(dtype=torch.bfloat16, ep=2, options=options))


@in_megatron
def check_parameter_gather(setup):
    layer, (x, _) = models.filled_layer(setup), models.tokens(setup)
    expected, _ = layer(x)
    ddp_config = DistributedDataParallelConfig(
        use_distributed_optimizer=True,
        overlap_grad_reduce=True,
        overlap_param_gather=True,
        bucket_size=HIDDEN * WIDTH,
    )
    ddp = DistributedDataParallel(layer.config, ddp_config, layer)
    # As after a step of the distributed optimizer, only this rank's part of a bucket is right.
    for bucket in (bucket for buffer in ddp.buffers for bucket in buffer.buckets):
        bucket.param_data.detach().chunk(2)[1 - dist.get_rank()].fill_(torch.nan)
    assert layer.experts.linear_fc2.weight0.isnan().any()
    assert layer.experts.fusion_report().fused
    assert ddp(x)[0].equal(expected)


def test_fused_experts_wait_for_overlapped_parameter_gathers(on_ranks):
    on_ranks(2, check_parameter_gather, Setup(options=BIASES))


# ---- Initialisation ----


@in_megatron
def check_initialisation(setup):
    """Against Megatron's linears, made in the same order from the same seeds."""
    config, count = setup.config(), EXPERTS // setup.ep
    experts = GroupedExperts(count, config)
    if config.init_model_with_meta_device:
        assert all(parameter.is_meta for parameter in experts.parameters())
        with torch.device(setup.device):
            experts.linear_fc1.reset_parameters()
            experts.linear_fc2.reset_parameters()
    models.seed()
    shared = {"config": config, "bias": config.add_bias_linear, "is_expert": True}
    shared |= {"skip_bias_add": True, "tp_group": parallel_state.get_expert_tensor_parallel_group()}
    fc1 = partial(tensor_parallel.ColumnParallelLinear, HIDDEN, 2 * WIDTH, stride=2)
    fc2 = partial(tensor_parallel.RowParallelLinear, WIDTH, HIDDEN, input_is_parallel=True)
    for linear, make, init_method in (
        (experts.linear_fc1, fc1, config.init_method),
        (experts.linear_fc2, fc2, config.output_layer_init_method),
    ):
        for index in range(count):
            for name, theirs in make(init_method=init_method, **shared).named_parameters():
                ours = linear.get_parameter(f"{name}{index}")
                torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
                for label in ("allreduce", "tensor_model_parallel", "partition_dim"):
                    assert getattr(ours, label, None) == getattr(theirs, label, None), label
                assert vars(ours).get("partition_stride") == vars(theirs).get("partition_stride")


@pytest.mark.parametrize("option", [None, "use_cpu_initialization", "init_model_with_meta_device"])
@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, {}), (2, {"tp": 2}), (4, {"ep": 2, "tp": 2, "etp": 2})]
)
def test_initial_values_and_attributes_are_megatrons(on_ranks, bf16, ranks, layout, option):
    options = {"add_bias_linear": "etp" not in layout} | ({option: True} if option else {})
    on_ranks(ranks, check_initialisation, bf16.but(options=options, **layout))


@in_megatron
def count_initialisations(setup):
    config, calls = setup.config(), []
    config.init_method = config.output_layer_init_method = calls.append
    GroupedExperts(EXPERTS, config)
    return len(calls)


@pytest.mark.parametrize("perform", [True, False])
def test_initialisation_can_be_skipped(on_ranks, perform):
    setup = Setup(options={"perform_initialization": perform})
    assert on_ranks(1, count_initialisations, setup) == [2 * EXPERTS * perform]


# ---- Checkpoints ----


def sharded(experts, singleton):
    """A block puts an axis of layers in front, unless shards are singletons."""
    metadata = {
        "singleton_local_shards": singleton,
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }
    return experts.sharded_state_dict("mlp.experts.", () if singleton else ((0, 0, 1),), metadata)


@in_megatron
def save_experts(setup, ours, singleton, folder):
    experts = models.filled_layer(setup, ours).experts
    state = sharded(experts, singleton)
    # The distributed optimizer finds a parameter's shard by its identity.
    for name, parameter in experts.named_parameters("mlp.experts"):
        assert state[name].data is parameter
    dist_checkpointing.save(state, folder)


@in_megatron
def check_loaded_experts(setup, ours, singleton, folder):
    experts = setup.layer(ours).experts
    state, missing, unexpected = dist_checkpointing.load(
        sharded(experts, singleton), folder, strict="return_all"
    )
    assert not missing
    assert not unexpected
    experts.load_state_dict({key.removeprefix("mlp.experts."): state[key] for key in state})
    whole = models.whole_weights(experts.config)
    for parameter, kind, index in models.shards(experts):
        assert parameter.float().cpu().equal(whole[kind][index]), (kind, index[0])


@pytest.mark.parametrize("ours_saves", [True, False], ids=["to megatron", "from megatron"])
@pytest.mark.parametrize(
    ("options", "singleton", "saved_by", "loaded_by"),
    [
        (BIASES, False, (4, {"ep": 2}), (1, {})),
        (BIASES, True, (2, {"ep": 2}), (4, {"ep": 4})),
        (NO_GATE, False, (1, {}), (4, {"ep": 2, "tp": 2, "etp": 2})),
        ({}, False, (4, {"ep": 2, "tp": 2, "etp": 2}), (2, {"ep": 2})),
    ],
)
def test_checkpoints_are_interchangeable(
    on_ranks, bf16, tmp_path, ours_saves, options, singleton, saved_by, loaded_by
):
    for (ranks, layout), function, ours in (
        (saved_by, save_experts, ours_saves),
        (loaded_by, check_loaded_experts, not ours_saves),
    ):
        on_ranks(ranks, function, bf16.but(options=options, **layout), ours, singleton, tmp_path)


@in_megatron
def state_dict_keys(setup):
    return list(GroupedExperts(2, setup.config()).state_dict())


def test_state_dict_has_the_keys_of_megatrons_grouped_experts(on_ranks):
    names = ("weight0", "weight1", "bias0", "bias1", "_extra_state")
    expected = [f"linear_fc{number}.{name}" for number in (1, 2) for name in names]
    assert on_ranks(1, state_dict_keys, Setup(options=BIASES)) == [expected]


# ---- Specs and whole models ----


@in_megatron
def check_gpt(setup, folder):
    """The MoE layer comes last, so that both models route alike."""
    config, length = setup.config(), 32
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    ours, theirs = (
        GPTModel(config, each, 128, max_sequence_length=length).to(setup.device, setup.dtype)
        for each in (replace_experts(spec), spec)
    )
    assert isinstance(ours.decoder.layers[1].mlp.experts, GroupedExperts)
    assert not isinstance(theirs.decoder.layers[1].mlp.experts, GroupedExperts)
    models.fill(theirs.decoder.layers[1].mlp.experts)
    dist_checkpointing.save(theirs.sharded_state_dict(), folder)
    ours.load_state_dict(dist_checkpointing.load(ours.sharded_state_dict(), folder))

    positions = torch.arange(length, device=setup.device)[None]
    future = torch.ones(1, 1, length, length, dtype=torch.bool, device=setup.device).triu(1)
    inputs = (3 * positions, positions, future)
    assert_close(*({"logits": on_host(model(*inputs))} for model in (ours, theirs)), setup.dtype)

    def loss():
        return ours(*inputs, labels=positions).float().mean()

    first, optimizer = loss().item(), torch.optim.Adam(ours.decoder.layers[1].parameters(), 1e-2)
    for _ in range(10):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    assert loss().item() < first - 0.3


def test_gpt_model_loads_megatrons_checkpoint_and_trains(on_ranks, setup, tmp_path):
    options = {"moe_layer_freq": [0, 1], "hidden_dropout": 0.0, "attention_dropout": 0.0}
    options |= {"normalization": "RMSNorm", "moe_shared_expert_intermediate_size": 32}
    on_ranks(1, check_gpt, setup.but(options=options), tmp_path)


def test_replacing_experts_copies_only_the_way_to_them():
    layer = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=EXPERTS)
    before = layer.submodules.mlp.keywords["submodules"].experts
    stack = ModuleSpec(object, params={"layers": (layer,)})
    (replaced,) = replace_experts(stack).params["layers"]
    assert replaced.submodules.mlp.keywords["submodules"].experts is GroupedExperts
    assert replaced.submodules.self_attention is layer.submodules.self_attention
    assert layer.submodules.mlp.keywords["submodules"].experts is before


def test_only_a_pipeline_stage_may_have_no_experts():
    dense = gpt_layer_specs.get_gpt_layer_local_spec()
    stage = gpt_layer_specs.TransformerBlockSubmodules([dense])
    assert replace_experts(stage) is stage
    with pytest.raises(ValueError, match="spec: expected one with an MoE layer, got a ModuleSpec"):
        replace_experts(dense)


# ---- Refusals ----


@in_megatron
def refusal_of(setup):
    with pytest.raises(ValueError, match="expected") as caught:
        GroupedExperts(EXPERTS, setup.config())
    return str(caught.value)


BLOCKWISE = {"fp8": "e4m3", "fp8_recipe": "blockwise"}


@pytest.mark.parametrize(
    ("option", "value", "others"),
    [
        ("activation_func_fp8_input_store", True, {}),
        ("batch_invariant_mode", True, {}),
        ("expert_gtp_weight_remat_size", 2, {}),
        ("moe_combine_bwd_dtype", "mxfp8", {}),
        ("moe_dispatch_fwd_dtype", "mxfp8", {}),
        ("moe_megakernel_backend", "mok", {}),
        ("moe_paged_stash", True, {}),
        ("moe_single_grouped_bias", True, {}),
        ("moe_single_grouped_weight", True, {}),
        ("moe_training_matches_inference", True, {}),
        ("moe_virtual_expert_load_balance", True, {}),
        ("quant_recipe", "a recipe", {}),
        ("use_kitchen", True, {}),
        ("transformer_impl", "inference_optimized", {}),
        ("offload_modules", ["moe_act"], {"fine_grained_activation_offloading": True}),
        ("use_te_activation_func", True, {"activation_func": torch.nn.functional.gelu}),
        ("moe_router_topk", 2, {"moe_apply_probs_on_input": True}),
        ("moe_mlp_glu_interleave_size", 64, {}),
        ("hidden_size", 60, {}),
        ("moe_latent_size", 12, {}),
        ("moe_ffn_hidden_size", 72, BLOCKWISE),
        ("fp8", "hybrid", BLOCKWISE),
        ("fp8_recipe", "delayed", BLOCKWISE),
        ("fp8_recipe", "tensorwise", BLOCKWISE),
        ("fp8_param", True, BLOCKWISE),
        ("fp8_wgrad", False, BLOCKWISE),
        ("fp8_recipe_attrs", {"x_block_scaling_dim": 2}, BLOCKWISE),
        ("first_last_layers_bf16", True, BLOCKWISE),
        ("fp4_recipe", "custom", {"fp4": "e2m1"}),
        ("fp4_param", True, {"fp4": "e2m1"}),
        ("fp4_recipe_attrs", {"disable_rht": True}, {"fp4": "e2m1"}),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(on_ranks, option, value, others):
    (message,) = on_ranks(1, refusal_of, Setup(unchecked={**others, option: value}))
    assert re.fullmatch(f"{option}: expected .*, got {re.escape(repr(value))}", message)


@pytest.mark.parametrize("unchecked", [BIASES, {"moe_ffn_hidden_size": 24}])
def test_refusals_under_expert_tensor_parallelism(on_ranks, unchecked):
    for message in on_ranks(2, refusal_of, Setup(tp=2, etp=2, unchecked=unchecked)):
        assert message.startswith(f"{next(iter(unchecked))}: expected")
