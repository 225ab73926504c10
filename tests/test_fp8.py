"""The layers' results under the FP8 block recipe. test_recipes.py has what all promise."""

import pytest
import torch

import moefuse
from judge import (
    assert_bits_of_unfused,
    assert_equals_reference,
    assert_follows_recipe,
    assert_matches_reference,
)
from moefuse import FP8Block
from problems import ExactInFp8, linear_problem, mlp_problem, polynomial_glu

layouts = pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
recipes = pytest.mark.parametrize("recipe", [FP8Block(), FP8Block(False)], ids=["2^k", "fp32"])

# Less than a block, half a tile, odd and even numbers of blocks, and none.
COUNTS = [1, 0, 127, 129, 44, 64, 300, 0]
EXACT = {"spare": 3, "data": ExactInFp8}


def exact_mlp(device, dtype=torch.bfloat16, hidden=160, width=128, counts=COUNTS, **options):
    """Exact up to h and dz, so that those are quantized as in the reference."""
    options = {"activation": polynomial_glu(), **EXACT, **options}
    return mlp_problem(device, dtype, counts, hidden, width, **options).under(FP8Block())


@layouts
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(128, 256), (32, 32), (160, 96), (704, 352), (512, 2336), (2880, 64)]
)
def test_linear_is_exact(device, dtype, transposed, inputs, outputs):
    problem = linear_problem(device, dtype, COUNTS, inputs, outputs, transposed=transposed, **EXACT)
    assert_equals_reference(problem, problem.under(FP8Block()).run())


@layouts
def test_linear_is_exact_by_every_route(device, route, transposed):
    problem = linear_problem(
        device, torch.bfloat16, COUNTS, 288, 160, transposed=transposed, **EXACT
    )
    assert_equals_reference(problem, problem.by(route).under(FP8Block()).run())


@recipes
@layouts
def test_linear_rounds_its_operands_as_defined(device, dtype, recipe, transposed):
    problem = linear_problem(device, dtype, COUNTS, 416, 288, spare=3, transposed=transposed)
    assert_matches_reference(problem.under(recipe))


@pytest.mark.parametrize(
    ("width", "interleave"),
    [(128, None), (32, None), (64, None), (96, None), (320, None), (384, None), (160, 1), (96, 8),
     (288, 32), (192, 64), (96, 24), (192, 96), (256, 128), (384, 192)],
)  # fmt: skip
def test_a_fused_mlp_has_the_bits_of_its_three_ops(device, dtype, width, interleave):
    problem = exact_mlp(device, dtype, width=width, activation=polynomial_glu(interleave))
    results = problem.run()
    assert_matches_reference(problem, results)
    assert_bits_of_unfused(problem, results)


@pytest.mark.parametrize("width", [32, 128, 160, 416])
def test_an_activation_without_a_gate(device, dtype, width):
    problem = exact_mlp(device, dtype, 32, width, activation=moefuse.ReLU2())
    results = problem.run()
    assert_matches_reference(problem, results)
    assert_bits_of_unfused(problem, results)


@layouts
@pytest.mark.parametrize("width", [32, 96, 256, 320])
def test_mlp_by_every_route(device, route, transposed, width):
    assert_matches_reference(exact_mlp(device, width=width, transposed=transposed).by(route))


@recipes
@pytest.mark.parametrize(
    "activation",
    [moefuse.SwiGLU(), moefuse.SwiGLU(32), moefuse.GeGLU(1), moefuse.ReLU2()],
    ids=repr,
)
def test_mlp_on_normal_data(device, dtype, recipe, activation):
    problem = mlp_problem(device, dtype, [300, 0, 200], 416, 384, activation=activation, spare=3)
    results = problem.under(recipe).run()
    assert_follows_recipe(problem, recipe, results)
    if not isinstance(activation, moefuse.GeGLU):  # which has no op
        assert_bits_of_unfused(problem.under(recipe), results)


def test_float32_on_the_cpu():
    assert_matches_reference(exact_mlp("cpu", torch.float32))


@pytest.mark.parametrize("route", ["packed", "gate-up lists", "ops main_grad"])
def test_many_more_tiles_than_the_gpu_has_blocks(device, route):
    counts = [(37 * expert) % 211 for expert in range(300)]
    assert_matches_reference(exact_mlp(device, hidden=288, counts=counts).by(route))
