"""The layers' results under the FP8 block recipe."""

import pytest
import torch

import moefuse
from judge import assert_equals_reference, assert_matches_reference, assert_same_bits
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


def assert_bits_of_unfused(problem, results):
    """But for dprobs, whose terms the two add up in different orders."""
    unfused = problem.by("ops unfused").run()
    torch.testing.assert_close(results["probs"], unfused.pop("probs"), rtol=1e-4, atol=1e-4)
    assert_same_bits(unfused, results)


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
    """A last bit of z may tip a row's largest value of h into the next E4M3 code, 9% away, so rows
    cannot be judged one by one. Whole results must be much closer to the recipe than it is to the
    exact layer."""
    problem = mlp_problem(device, dtype, [300, 0, 200], 416, 384, activation=activation, spare=3)
    results = problem.under(recipe).run()
    by_recipe, exact = problem.under(recipe).expected(), problem.expected()
    for name in ("y", "x", "w1", "w2", "probs", "b1"):
        error = (results[name].cpu() - by_recipe[name]).norm()
        assert error < (by_recipe[name] - exact[name]).norm() / 3, name
    if not isinstance(activation, moefuse.GeGLU):  # which has no op
        assert_bits_of_unfused(problem.under(recipe), results)


def test_float32_on_the_cpu():
    assert_matches_reference(exact_mlp("cpu", torch.float32))


@pytest.mark.parametrize("route", ["packed", "gate-up lists", "ops main_grad"])
def test_many_more_tiles_than_the_gpu_has_blocks(device, route):
    counts = [(37 * expert) % 211 for expert in range(300)]
    assert_matches_reference(exact_mlp(device, hidden=288, counts=counts).by(route))


@pytest.mark.parametrize("width", [128, 96])
def test_each_gradient_alone_has_the_same_bits(device, width):
    problem = exact_mlp(device, width=width)
    together = problem.run()
    for name in problem.tensors:
        assert_same_bits(problem.run(wanted=[name]), together)
    with torch.no_grad():
        assert torch.equal(problem.forward(), together["y"])


@pytest.mark.parametrize("spare", [0, 130])
def test_no_live_rows_give_zeros(device, route, spare):
    for result in exact_mlp(device, counts=[0, 0], spare=spare).by(route).run().values():
        assert not result.any()


def test_spare_rows_are_never_read(device, route):
    problem = exact_mlp(device, spare=200).by(route)
    expected = problem.run()
    for tensor in (problem.dy, *(problem.tensors[name] for name in ("x", "probs", "bias_scale"))):
        tensor[sum(COUNTS) :] = torch.nan
    assert_same_bits(problem.run(), expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["x", "dy", "w1", "w2"])
def test_a_divergence_shows_in_its_own_expert_only(device, name, value):
    problem = mlp_problem(device, torch.bfloat16, [70, 30, 130], 160, 128).under(FP8Block())
    clean = problem.run()
    tensor = problem.tensors.get(name, problem.dy)
    tensor[(1, 5, 7) if tensor.ndim == 3 else (99, 7)] = value
    results = problem.run()
    for result in ("x", "w1") if name == "dy" else ("y", "x", "w1"):
        assert not results[result].isfinite().all()
    for key, result in results.items():
        others = [0, 2] if len(result) == 3 else [*range(70), *range(100, 230)]
        assert torch.equal(result[others], clean[key][others]), key


@recipes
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


@recipes
def test_a_row_has_the_same_bits_in_any_batch(device, recipe):
    problem = mlp_problem(device, torch.bfloat16, [300, 200]).under(recipe)
    whole = problem.run(wanted=["x", "probs"])
    part = problem.take_rows(slice(293, 310), [7, 10]).run(wanted=["x", "probs"])
    assert_same_bits(part, {name: result[293:310] for name, result in whole.items()})


@pytest.mark.large
def test_runs_that_compete_for_the_gpu_have_the_same_bits(gpu, route):
    problem = mlp_problem(gpu, torch.bfloat16, [3000, 1, 0, 5000, 777], 1024, 512)
    problem = problem.by(route).under(FP8Block())
    expected, runs = problem.run(), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(3)] * 5:
        with torch.cuda.stream(stream):
            runs.append(problem.run(problem.counts))
    torch.cuda.synchronize()
    for results in runs:
        assert_same_bits(results, expected)


def test_a_graph_follows_changed_counts(gpu, route):
    problem = mlp_problem(gpu, torch.bfloat16, [256] * 4).by(route).under(FP8Block())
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
def test_a_width_that_the_recipe_cannot_take(device, hidden, width, message):
    problem = mlp_problem(device, torch.bfloat16, [8], hidden, width).under(FP8Block())
    with pytest.raises(ValueError, match=f"{message} to be a multiple of 32 .* FP8 .* got 72"):
        problem.forward()


@pytest.mark.parametrize("make", [linear_problem, mlp_problem])
def test_counts_of_the_wrong_length_are_named(make):
    with pytest.raises(ValueError, match=r"counts: expected shape \[E\] = \[1\], got \[2\]"):
        make("cpu", torch.bfloat16, [8]).under(FP8Block()).run([4, 4])
