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
def test_nan_in_spare_rows_affects_nothing(device, dtype, make, route):
    clean = make(device, dtype, [100, 0, 156], spare=256).by(route)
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
def test_empty_experts_and_batches_get_zero_gradients(device, make, counts, spare, route):
    assert_matches_reference(make(device, torch.bfloat16, counts, spare=spare).by(route))


def test_every_hook_fires_for_an_empty_batch(device, route):
    problem = mlp_problem(device, torch.bfloat16, [0, 0]).by(route)
    fired = set()
    for name, tensor in problem.tensors.items():
        tensor.requires_grad_().register_post_accumulate_grad_hook(
            lambda _, name=name: fired.add(name)
        )
    problem.forward().sum().backward()
    assert fired == set(problem.tensors)


@pytest.mark.parametrize(
    "activation",
    [moefuse.SwiGLU(), moefuse.ClampedGeGLU(), moefuse.GeGLU(), moefuse.ReLU2()],
    ids=repr,
)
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


def test_divergence_stays_in_its_expert_by_every_route(device, route):
    clean = mlp_problem(device, torch.bfloat16, [70, 50, 60], 72, 40).by(route)
    results = clean.replace(x=overwritten(clean.tensors["x"], (70, 5), torch.nan)).run()
    assert results["y"].isnan().any(1).nonzero().tolist() == [[70]]
    assert results["x"].isnan().any(1).nonzero().tolist() == [[70]]
    assert results["w1"].isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("column", [3, 256 + 3], ids=["gate", "up"])
def test_the_clamp_keeps_a_nan(device, dtype, column):
    problem = mlp_problem(device, dtype, [5], activation=moefuse.ClampedGeGLU())
    assert (
        problem.forward(b1=overwritten(problem.tensors["b1"], (0, column), torch.nan)).isnan().all()
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_nan_weights_stay_in_their_expert(device, transposed, route):
    clean = mlp_problem(device, torch.bfloat16, [70, 0, 60], 72, 40, transposed=transposed).by(
        route
    )
    names = ("w1", "w2", "b1", "b2")
    dirty = clean.replace(
        **{name: overwritten(clean.tensors[name], 1, torch.nan) for name in names}
    )
    assert_same_bits(dirty.run(), clean.run())
