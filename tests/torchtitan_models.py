"""A step of torchtitan's debug models in FP32 on the CPU, parallelized by torchtitan's own code."""

import contextlib
import importlib
import zlib
from dataclasses import dataclass
from unittest import mock

import spmd_types as spmd
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, debug, distribute_tensor
from torchtitan import config as configs
from torchtitan.distributed import spmd_types as titan_spmd
from torchtitan.models import gpt_oss, qwen3
from torchtitan.models.common.moe import MoE

import torchtitan_layers as layers

if layers.HAS_INNER_EXPERTS:
    from torchtitan.config import ParallelismConfig
else:
    from torchtitan.config.parallelism import ParallelismConfig

LENGTH, WIDTH = 24, 64


@dataclass(frozen=True)
class Plan:
    """Ranks that `tp` leaves over are FSDP's, and `ep` borrows from both."""

    ranks: int
    ep: int = 1
    tp: int = 1
    sequence_parallel: bool = True
    backend: str = "spmd_types"
    checkpointed: bool = False
    typechecked: bool = False
    compiled: bool = False
    experts: int = 4

    def parallelism(self):
        return ParallelismConfig(
            data_parallel_shard_degree=self.ranks // self.tp,
            expert_parallel_degree=self.ep,
            tensor_parallel_degree=self.tp,
            enable_sequence_parallel=self.sequence_parallel,
            **({"spmd_backend": self.backend} if layers.HAS_INNER_EXPERTS else {}),
        )


def model_config(name, plan):
    package, flavor = {"qwen3": (qwen3, "debugmodel_moe"), "gpt_oss": (gpt_oss, "debugmodel")}[name]
    if layers.HAS_INNER_EXPERTS:
        config = package.model_registry(flavor, attn_backend="flex").model
        sharding = importlib.import_module(f"{package.__name__}.sharding")
        getattr(sharding, f"set_{name}_sharding_config")(
            config, enable_sp=plan.sequence_parallel, enable_ep=plan.ep > 1
        )
    else:
        config = package.build_model_config(
            flavor, parallelism=plan.parallelism(), seq_len=LENGTH, attn_backend="flex"
        )
    config.layers = config.layers[:2]
    for _, moe, *_ in config.traverse(MoE.Config):
        shrink(moe, plan.experts)
    return config


def shrink(moe, count):
    router, experts = moe.router, moe.routed_experts
    moe.num_experts = router.num_experts = router.gate.out_features = count
    experts.token_dispatcher.num_experts = count
    router.top_k = experts.token_dispatcher.top_k = 2
    if layers.HAS_INNER_EXPERTS:
        experts.inner_experts.num_experts, experts.inner_experts.hidden_dim = count, WIDTH
    else:
        experts.w13.group_size = experts.w2.group_size = count
        experts.w13.out_features = experts.w2.in_features = WIDTH
        router.aux_loss = None  # it depends on how tokens are split over ranks


def instead_of_attention(q, k, v, *_, **__):
    """None of torchtitan's kernels has a backward pass on the CPU."""
    with spmd.no_typecheck():
        y = q.tanh() * (k + v).repeat_interleave(q.shape[-2] // k.shape[-2], -2)
    if spmd.is_type_checking():
        spmd.assert_type_like(y, q)
    return y


def build(config):
    with torch.device("meta"):
        model = config.build()
    for block in model.layers.values():
        block.attention.inner_attention.forward = instead_of_attention
    return model


def parallelize(model, name, plan):
    """Gives the context in which the model then runs."""
    degrees = {"dp_replicate": 1, "dp_shard": plan.ranks // plan.tp, "cp": 1, "pp": 1}
    degrees.update(tp=plan.tp, ep=plan.ep, world_size=plan.ranks)
    options = {"parallelism": plan.parallelism(), "dump_folder": ""}
    if layers.RELEASE < (0, 5):
        options["training"] = configs.TrainingConfig(mixed_precision_param="float32")

    if layers.HAS_INNER_EXPERTS:
        from torchtitan.distributed import parallel_dims, utils
        from torchtitan.distributed.activation_checkpoint import SelectiveAC

        utils.set_spmd_backend(plan.backend)
        meshes = parallel_dims.ParallelDims(**degrees, spmd_backend=plan.backend)
        with mock.patch.object(parallel_dims, "device_type", "cpu"):
            meshes.build_mesh()
        {"qwen3": qwen3.parallelize_qwen3, "gpt_oss": gpt_oss.parallelize_gptoss}[name](
            model,
            parallel_dims=meshes,
            compile_config=configs.CompileConfig(enable=plan.compiled, backend="aot_eager"),
            ac_config=SelectiveAC.Config() if plan.checkpointed else None,
            **options,
        )
        context = utils.get_spmd_context(parallel_dims=meshes, spmd_typechecking=plan.typechecked)
        return context()

    from torchtitan.distributed import activation_remat, local_compile, parallelism_context

    meshes = parallelism_context.ParallelismContext(
        **degrees, enable_sequence_parallel=plan.sequence_parallel
    )
    with mock.patch.object(parallelism_context, "device_type", "cpu"):
        meshes.build_mesh()
    if layers.RELEASE < (0, 5):
        options["local_compile_regions"] = []
    else:
        options["local_compile"] = local_compile.LocalCompileConfig()
        options["precision"] = configs.PrecisionConfig(param_dtype="float32")
    remat = activation_remat.DefaultActivationRematConfig() if plan.checkpointed else None
    model.parallelize(parallelism_context=meshes, activation_remat=remat, **options)
    return meshes.activate_spmd(typechecking=plan.typechecked)


def plain_name(name):
    return name.replace("._checkpoint_wrapped_module", "")


@torch.no_grad()
def fill(model):
    """Each parameter's values depend on its name alone, however it is sharded."""
    model.to_empty(device="cpu")
    model.init_states()
    for name, parameter in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(plain_name(name).encode()))
        values = torch.randn(parameter.shape, generator=generator)
        values = 1 + values / 8 if "norm" in name else values / parameter.shape[-1] ** 0.5
        if isinstance(parameter, DTensor):
            layout = parameter.device_mesh, parameter.placements
            values = distribute_tensor(values, *layout, src_data_rank=None)
        parameter.copy_(values)


def inputs(batch):
    with spmd.no_typecheck():
        tokens = torch.randint(2048, (LENGTH,), generator=torch.Generator().manual_seed(batch))
        pair = tokens, torch.arange(LENGTH)
        pair = [tensor[None] for tensor in pair] if layers.HAS_INNER_EXPERTS else pair
    if spmd.is_type_checking():
        for tensor in pair:
            spmd.assert_type(tensor, {"dp": spmd.S(0), "cp": spmd.R, "tp": spmd.R})
    return pair


def step(model, context, batches):
    """The loss of these batches, which is a sum over logits, and every gradient."""
    loss = 0.0
    with context:
        for batch in batches:
            tokens, positions = inputs(batch)
            logits = model(tokens, positions=positions)
            with spmd.no_typecheck():
                own = logits.to_local() if isinstance(logits, DTensor) else logits
                part = own.float().square().sum()
                part.backward()
                loss = loss + part.detach()
    gradients = {
        plain_name(name): p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad
        for name, p in model.named_parameters()
        if not name.endswith("sinks")  # of the attention that is left out
    }
    return {"loss": loss, **gradients}


def ragged_all_to_all(outputs, inputs, group):
    """Gloo takes uneven parts only within a single tensor."""
    received, sent = [len(part) for part in outputs], [len(part) for part in inputs]
    whole = torch.cat(outputs)
    dist.all_to_all_single(whole, torch.cat(inputs), received, sent, group)
    for output, part in zip(outputs, whole.split(received), strict=True):
        output.copy_(part)


@mock.patch.object(dist, "all_to_all", ragged_all_to_all)
def step_with_bf16_experts(name, plan, fused):
    # Both still hold the meshes of the model before.
    debug._clear_sharding_prop_cache()
    vars(titan_spmd._MESH_TLS).clear()
    config = model_config(name, plan)
    model = build(layers.overridden(config) if fused else config)
    context = parallelize(model, name, plan)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # Gloo has no scaled sum
    fill(model)
    results = step(model, context, [dist.get_rank() // plan.tp])
    dist.all_reduce(results["loss"])
    return results


@layers.without_bf16()
def parallel_step(name, plan, fused):
    return step_with_bf16_experts(name, plan, fused)


@layers.without_bf16()
def single_step(name, plan):
    """All of the plan's batches, on stock experts in one process."""
    model = build(model_config(name, Plan(1, experts=plan.experts)))
    fill(model)
    return step(model, contextlib.nullcontext(), range(plan.ranks // plan.tp))
