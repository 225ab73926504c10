"""What the layers promise under every recipe."""

import pytest
import torch

from judge import assert_matches_reference, assert_same_bits
from moefuse import MXFP8, NVFP4, FP8Block
from problems import linear_problem, mlp_problem

COUNTS = [1, 0, 127, 129, 44, 64, 300, 0]
RECIPES = {
    "fp8": FP8Block(),
    "fp8-fp32-scales": FP8Block(False),
    "mxfp8": MXFP8(),
    "nvfp4": NVFP4(stochastic_rounding=False),
}


@pytest.fixture(params=RECIPES)
def recipe(request):
    return RECIPES[request.param]


def small_mlp(device, recipe, width=128, counts=COUNTS, spare=3):
    return mlp_problem(device, torch.bfloat16, counts, 160, width, spare=spare).under(recipe)


@pytest.mark.parametrize("width", [128, 96])
def test_each_gradient_alone_has_the_same_bits(device, recipe, width):
    problem = small_mlp(device, recipe, width=width)
    together = problem.run()
    for name in problem.tensors:
        assert_same_bits(problem.run(wanted=[name]), together)
    with torch.no_grad():
        assert torch.equal(problem.forward(), together["y"])


@pytest.mark.parametrize("spare", [0, 130])
def test_no_live_rows_give_zeros(device, recipe, route, spare):
    for result in small_mlp(device, recipe, counts=[0, 0], spare=spare).by(route).run().values():
        assert not result.any()


def test_spare_rows_are_never_read(device, recipe, route):
    problem = small_mlp(device, recipe, spare=200).by(route)
    expected = problem.run()
    for tensor in (problem.dy, *(problem.tensors[name] for name in ("x", "probs", "bias_scale"))):
        tensor[sum(COUNTS) :] = torch.nan
    assert_same_bits(problem.run(), expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["x", "dy", "w1", "w2"])
def test_a_divergence_shows_in_its_own_expert_only(device, recipe, name, value):
    problem = mlp_problem(device, torch.bfloat16, [70, 30, 130], 160, 128).under(recipe)
    clean = problem.run()
    tensor = problem.tensors.get(name, problem.dy)
    tensor[(1, 5, 7) if tensor.ndim == 3 else (99, 7)] = value
    results = problem.run()
    for result in ("x", "w1") if name == "dy" else ("y", "x", "w1"):
        assert not results[result].isfinite().all()
    for key, result in results.items():
        others = [0, 2] if len(result) == 3 else [*range(70), *range(100, 230)]
        assert torch.equal(result[others], clean[key][others]), key


@pytest.mark.parametrize("size", [0.0, 1e-36, 1e-39])
def test_tiny_blocks_and_probs_of_zero_leave_dprobs_right(device, recipe, size):
    problem = mlp_problem(device, torch.bfloat16, [200, 100], 256, 128).under(recipe)
    problem.tensors["x"][:, :128] *= size
    problem.dy[:, 128:] *= size
    problem.tensors["w2"][0, :128] *= size
    problem.tensors["probs"][:150] = 0
    results = problem.run()
    assert all(result.isfinite().all() for result in results.values())
    assert_matches_reference(problem, {"probs": results["probs"]}, tolerance=3e-2)


def test_a_row_has_the_same_bits_in_any_batch(device, recipe):
    if isinstance(recipe, NVFP4):
        pytest.skip("a tensor scale depends on all of an expert's rows")
    problem = mlp_problem(device, torch.bfloat16, [300, 200]).under(recipe)
    whole = problem.run(wanted=["x", "probs"])
    part = problem.take_rows(slice(293, 310), [7, 10]).run(wanted=["x", "probs"])
    assert_same_bits(part, {name: result[293:310] for name, result in whole.items()})


@pytest.mark.large
def test_runs_that_compete_for_the_gpu_have_the_same_bits(gpu, recipe, route):
    problem = mlp_problem(gpu, torch.bfloat16, [3000, 1, 0, 5000, 777], 1024, 512)
    problem = problem.by(route).under(recipe)
    expected, runs = problem.run(), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(3)] * 5:
        with torch.cuda.stream(stream):
            runs.append(problem.run(problem.counts))
    torch.cuda.synchronize()
    for results in runs:
        assert_same_bits(results, expected)


def test_a_graph_follows_changed_counts(gpu, recipe, route):
    problem = mlp_problem(gpu, torch.bfloat16, [256] * 4).by(route).under(recipe)
    counts = torch.tensor([256] * 4, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = problem.run(counts)
    for changed in ([256] * 4, [0, 1024, 0, 0], [1, 0, 127, 300], [129, 129, 129, 637], [0] * 4):
        counts.copy_(torch.tensor(changed))
        graph.replay()
        assert_same_bits(captured, problem.with_counts(changed).run())


@pytest.mark.parametrize(
    ("hidden", "width", "message"), [(72, 64, "x: expected H"), (64, 72, "w2: expected F")]
)
def test_a_width_that_the_recipe_cannot_take(device, recipe, hidden, width, message):
    problem = mlp_problem(device, torch.bfloat16, [8], hidden, width).under(recipe)
    with pytest.raises(ValueError, match=f"{message} to be a multiple of 32 .* recipe, got 72"):
        problem.forward()


@pytest.mark.parametrize("make", [linear_problem, mlp_problem])
def test_counts_of_the_wrong_length_are_named(make, recipe):
    with pytest.raises(ValueError, match=r"counts: expected shape \[E\] = \[1\], got \[2\]"):
        make("cpu", torch.bfloat16, [8]).under(recipe).run([4, 4])
