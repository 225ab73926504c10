"""The checks themselves fail when they should."""

import pytest
import torch

from judge import assert_matches_reference
from problems import mlp_problem


@pytest.fixture(scope="module")
def problem():
    return mlp_problem("cpu", torch.bfloat16, [300, 300], 64, 64, spare=2)


def test_new_memory_is_poisoned(device):
    like = torch.zeros(1, device=device, dtype=torch.bfloat16)
    assert like.new_empty(1000).isnan().all()
    assert (like.new_empty(1000, dtype=torch.uint8) == 0xFF).all()


@pytest.mark.parametrize("name", ["y", "x", "w1", "w2", "probs", "b1", "b2", "bias_scale"])
@pytest.mark.parametrize("factor", [0.0, 1.05, float("nan")])
def test_a_wrong_result_fails(problem, name, factor):
    with pytest.raises(AssertionError, match=name):
        assert_matches_reference(problem, {name: problem.run()[name] * factor})


def test_swapped_experts_fail(problem):
    swapped = problem.replace(w2=problem.tensors["w2"].flip(0))
    with pytest.raises(AssertionError, match="expert 0"):
        assert_matches_reference(problem, swapped.run())


def test_one_wrong_scale_fails(problem):
    probs = problem.tensors["probs"].clone()
    probs[417] *= 1.1
    with pytest.raises(AssertionError, match=r"expert 1: rows \[117\]"):
        assert_matches_reference(problem, problem.replace(probs=probs).run())
