"""Spare rows, empty experts, and where a NaN may and must show."""

import pytest
import torch

import moefuse
from judge import assert_matches_reference, assert_same_bits
from problems import ROW_TENSORS, linear_problem, mlp_problem

layers = pytest.mark.parametrize("make", [linear_problem, mlp_problem])


def overwritten(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


@layers
def test_nan_in_spare_rows_affects_nothing(device, dtype, make):
    clean = make(device, dtype, [100, 0, 156], spare=256)
    rows = {
        name: t
        for name, t in {**clean.tensors, "dy": clean.dy}.items()
        if name in (*ROW_TENSORS, "dy")
    }
    dirty = clean.replace(
        **{name: overwritten(t, slice(256, None), torch.nan) for name, t in rows.items()}
    )
    expected = clean.run()
    assert_matches_reference(clean, expected)
    for _ in range(3):
        assert_same_bits(dirty.run(), expected)


@layers
@pytest.mark.parametrize(
    ("counts", "spare"), [([0, 162, 0, 0, 83, 0], 0), ([0, 0, 0], 0), ([0, 0, 0], 200), ([0], 1)]
)
def test_empty_experts_and_batches_get_zero_gradients(device, make, counts, spare):
    assert_matches_reference(make(device, torch.bfloat16, counts, spare=spare))


def test_every_hook_fires_for_an_empty_batch(device):
    problem = mlp_problem(device, torch.bfloat16, [0, 0])
    fired = set()
    for name, tensor in problem.tensors.items():
        tensor.requires_grad_().register_post_accumulate_grad_hook(
            lambda _, name=name: fired.add(name)
        )
    problem.forward().sum().backward()
    assert fired == set(problem.tensors)


@pytest.mark.parametrize("activation", [moefuse.SwiGLU(), moefuse.ClampedGeGLU()], ids=repr)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("row", [70, 119], ids=["first", "last"])
def test_divergence_shows_in_its_own_row_and_expert_only(device, dtype, activation, value, row):
    clean = mlp_problem(device, dtype, [70, 50, 60], activation=activation)
    results = clean.replace(x=overwritten(clean.tensors["x"], (row, 5), value)).run()
    expected = clean.run()
    for name, index in (("y", row), ("x", row), ("probs", row), ("w1", 1), ("w2", 1), ("b1", 1)):
        assert not results[name][index].isfinite().all(), name
        results[name][index] = expected[name][index]
    assert_same_bits(results, expected)


@pytest.mark.parametrize("column", [3, 256 + 3], ids=["gate", "up"])
def test_the_clamp_keeps_a_nan(device, dtype, column):
    problem = mlp_problem(device, dtype, [5], activation=moefuse.ClampedGeGLU())
    assert (
        problem.forward(b1=overwritten(problem.tensors["b1"], (0, column), torch.nan)).isnan().all()
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_nan_weights_stay_in_their_expert(device, transposed):
    clean = mlp_problem(device, torch.bfloat16, [70, 0, 60], 72, 40, transposed=transposed)
    names = ("w1", "w2", "b1", "b2")
    dirty = clean.replace(
        **{name: overwritten(clean.tensors[name], 1, torch.nan) for name in names}
    )
    assert_same_bits(dirty.run(), clean.run())
