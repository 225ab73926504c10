"""moefuse.torchtitan in whole models on two and four ranks, under FSDP, EP and TP."""

import pytest

pytest.importorskip("torchtitan")
# torchtitan's MoE layer runs on an older PyTorch than its models do.
pytest.importorskip("torchtitan.models.gpt_oss", exc_type=ImportError)

import torchtitan_layers as layers
import torchtitan_models as models
from torchtitan_models import Plan

pytestmark = pytest.mark.filterwarnings("ignore:In CPU autocast")  # by the router of 0.3

# FP32, through two blocks and a head.
TOLERANCE = 1e-4

CASES = {
    "fsdp-typechecked": ("gpt_oss", Plan(2, typechecked=True)),
    "fsdp-checkpointed": ("qwen3", Plan(2, checkpointed=True)),
    "ep": ("qwen3", Plan(2, ep=2)),
    "ep-tp-replicated": ("gpt_oss", Plan(2, ep=2, tp=2, sequence_parallel=False)),
    "ep4-checkpointed": ("gpt_oss", Plan(4, ep=4, checkpointed=True)),
    "ep-fsdp-few-experts": ("qwen3", Plan(4, ep=2, experts=2)),
    "ep-tp-fsdp": ("gpt_oss", Plan(4, ep=2, tp=2)),
    "ep-tp-fsdp-typechecked": ("qwen3", Plan(4, ep=2, tp=2, typechecked=True)),
}
if layers.HAS_INNER_EXPERTS:
    CASES |= {
        "tp-typechecked": ("qwen3", Plan(2, tp=2, typechecked=True)),
        "ep-fsdp-dtensor": ("gpt_oss", Plan(4, ep=2, backend="partial_dtensor")),
    }


@pytest.mark.parametrize(("name", "plan"), CASES.values(), ids=CASES)
def test_loss_and_gradients_are_those_of_one_process(on_ranks, name, plan):
    fused, *_ = on_ranks(plan.ranks, models.parallel_step, name, plan, fused=True)
    layers.assert_close(fused, models.single_step(name, plan), TOLERANCE)


@pytest.mark.skipif(not layers.HAS_INNER_EXPERTS, reason="only torchtitan 0.3 splits an expert")
@pytest.mark.parametrize(
    ("name", "backend"),
    [("gpt_oss", "spmd_types"), ("gpt_oss", "partial_dtensor"), ("qwen3", "partial_dtensor")],
)
def test_tensor_parallel_experts_match_stock_ones(on_ranks, name, backend):
    """In these cases torchtitan's own results are not those of one process."""
    plan = Plan(2, tp=2, backend=backend)
    fused, stock = (on_ranks(2, models.parallel_step, name, plan, f)[0] for f in (True, False))
    layers.assert_close(fused, stock, TOLERANCE)


@pytest.mark.skipif(not layers.HAS_INNER_EXPERTS, reason="only torchtitan 0.3 compiles blocks")
def test_compiled_blocks_take_a_number_of_rows_that_depends_on_the_routing(on_ranks):
    plans = Plan(2, ep=2, checkpointed=True, compiled=True), Plan(2, ep=2)
    compiled, eager = (on_ranks(2, models.step_with_bf16_experts, "qwen3", p, True) for p in plans)
    layers.assert_close(compiled[0], eager[0], layers.BF16_PAIR)
