"""moefuse.hf under transformers' own expert, tensor and data parallelism."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor, Shard
from transformers.distributed import DistributedConfig

from hf_models import draw_tokens, loss_and_gradients, make_model
from recorder import Recorder

EIGHT_EXPERTS = {
    "qwen3_moe": {"num_experts": 8},
    "mixtral": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 8},
}
EXPERTS_BY_COLUMNS = {
    "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.experts.down_proj": "rowwise",
    "model.layers.*.mlp.experts": "moe_tp_experts",
}


def whole(sharded):
    if not hasattr(sharded.placements[0], "split_factor"):
        return sharded.full_tensor()
    gate_and_up = sharded.to_local().unflatten(1, (2, -1))  # a rank has some columns of each
    return (
        DTensor.from_local(gate_and_up, sharded.device_mesh, [Shard(2)]).full_tensor().flatten(1, 2)
    )


def run_sharded(folder, kind):
    """The loss and every gradient, whole."""
    size = dist.get_world_size()
    options = {
        "experts": {"tp_size": size, "ep_size": size, "tp_plan": {}},
        "tensors": {"tp_size": size, "tp_plan": EXPERTS_BY_COLUMNS},
        "fsdp": {"fsdp_size": size},
    }
    config = DistributedConfig(**options[kind])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=config, experts_implementation="moefuse"
    ).train()
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, DTensor)
    with Recorder() as recorder:
        results = loss_and_gradients(model, draw_tokens())
    assert recorder.names.count("moe") == recorder.names.count("moe_backward") == 2
    return {name: whole(t) if isinstance(t, DTensor) else t for name, t in results.items()}


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers wants a GPU for each rank")
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *((family, "experts") for family in EIGHT_EXPERTS),
        ("qwen3_moe", "tensors"),
        ("mixtral", "tensors"),
        ("qwen3_moe", "fsdp"),
    ],
)
@pytest.mark.parametrize("size", [2, 4])
def test_ranks_follow_one_process_with_eager_experts(on_ranks, tmp_path, size, family, kind):
    model = make_model(family, implementation="eager", **EIGHT_EXPERTS[family])
    model.save_pretrained(tmp_path)
    expected = loss_and_gradients(model, draw_tokens())
    for results in on_ranks(size, run_sharded, tmp_path, kind):
        assert results.keys() == expected.keys()
        for name, wanted in expected.items():
            assert (results[name] - wanted).norm() <= 2e-5 * wanted.norm().clamp_min(1e-3), name
