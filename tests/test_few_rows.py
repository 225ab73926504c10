"""Narrow tiles, and the kernels that start before the previous one has ended."""

import pytest
import torch

import moefuse
from judge import assert_equals_reference, assert_same_bits
from problems import Exact, exact_mlp, linear_problem, mlp_problem, polynomial_glu
from routed_problems import routed_problem

layouts = pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])

# Either side of a strip and of a narrow tile, and past a whole one. The mean is under 16.
COUNTS = [1, 0, 16, 17, 4, 5, 32, 33, 131] + [0] * 6 + [2]


@layouts
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(8, 8), (64, 128), (72, 136), (128, 56), (200, 264), (1096, 72)]
)
def test_linear(device, dtype, transposed, inputs, outputs):
    options = {"spare": 3, "transposed": transposed, "data": Exact}
    assert_equals_reference(linear_problem(device, dtype, COUNTS, inputs, outputs, **options))


@layouts
@pytest.mark.parametrize(
    ("width", "interleave"), [(8, None), (200, None), (136, 1), (96, 32), (72, 24), (256, 128)]
)
def test_gate_layouts(device, dtype, transposed, width, interleave):
    options = {"spare": 3, "transposed": transposed, "data": Exact}
    assert_equals_reference(
        mlp_problem(
            device, dtype, COUNTS, 136, width, activation=polynomial_glu(interleave), **options
        )
    )


@layouts
@pytest.mark.parametrize("width", [8, 200])
def test_every_route(device, transposed, route, width):
    problem = exact_mlp(device, torch.bfloat16, COUNTS, 136, width, transposed=transposed)
    assert_equals_reference(problem.by(route))


@pytest.mark.parametrize("route", ["packed", "gate-up lists"])
@pytest.mark.parametrize("hidden", [24, 328])
def test_many_more_tiles_than_the_gpu_has_blocks(device, hidden, route):
    counts = [(7 * expert) % 37 if expert % 3 else 0 for expert in range(300)]
    assert_equals_reference(exact_mlp(device, torch.bfloat16, counts, hidden, 136).by(route))


def test_a_nan_stays_out_of_later_tiles(device):
    """Their padding lines still hold the rows of earlier ones."""
    problem = mlp_problem(device, torch.bfloat16, [31] * 150 + [1] * 300, 72, 40)
    spoilt = problem.tensors["x"].clone()
    spoilt[:-300] = torch.nan
    assert torch.equal(problem.forward(x=spoilt)[-300:], problem.forward()[-300:])


@pytest.mark.large
@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize("discrete", [False, True], ids=["packed", "discrete"])
@pytest.mark.parametrize("recipe", [None, moefuse.MXFP8()], ids=repr)
def test_calls_back_to_back_in_a_graph(gpu, recipe, discrete, tokens):
    """Each takes the last one's result and workspace, and at times weights written just before."""
    problem = routed_problem(gpu, torch.bfloat16, tokens, 80, 4, 1024, 512).under(recipe)
    all_ids = [problem.expert_ids.roll(turn).remainder(80 - turn) for turn in range(8)]

    def chain(after_each):
        x, w1, w2 = (problem.tensors[name].clone() for name in ("x", "w1", "w2"))
        weights = {"w1": w1.unbind(), "w2": w2.unbind()} if discrete else {"w1": w1, "w2": w2}
        for turn, ids in enumerate(all_ids):
            if turn % 3 == 2:
                x = x.tanh()
                w1.neg_()
                w2.neg_()
            x = problem.forward(x=x, expert_ids=ids, **weights)
            after_each()
        return {"y": x}

    expected = chain(torch.cuda.synchronize)
    assert expected["y"].isfinite().all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = chain(lambda: None)
    for _ in range(100):
        graph.replay()
        assert_same_bits(captured, expected)
