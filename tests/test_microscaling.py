"""The layers' results under MXFP8 and NVFP4. test_recipes.py has what all recipes promise."""

import pytest
import torch

import moefuse
from judge import (
    assert_bits_of_unfused,
    assert_equals_reference,
    assert_follows_recipe,
    assert_matches_reference,
    assert_same_bits,
)
from moefuse import MXFP8, NVFP4, GateUp, WeightCopies, quantize, to_mxfp8
from problems import ExactInFp8, linear_problem, mlp_problem, polynomial_glu, results_of

NEAREST = NVFP4(stochastic_rounding=False)
PLAIN = NVFP4(hadamard=False, stochastic_rounding=False)
layouts = pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
recipes = pytest.mark.parametrize("recipe", [MXFP8(), NEAREST], ids=["mxfp8", "nvfp4"])

# Less than a run, a block and a tile, odd and even numbers of each, and none.
COUNTS = [1, 0, 127, 129, 44, 64, 300, 0]
EXACT = {"spare": 3, "data": ExactInFp8}


@layouts
@pytest.mark.parametrize(("inputs", "outputs"), [(128, 256), (32, 32), (160, 96), (704, 352)])
def test_mxfp8_is_exact(device, dtype, transposed, inputs, outputs):
    problem = linear_problem(device, dtype, COUNTS, inputs, outputs, transposed=transposed, **EXACT)
    assert_equals_reference(problem, problem.under(MXFP8()).run())


@layouts
@pytest.mark.parametrize("recipe", [MXFP8(), NEAREST, PLAIN], ids=repr)
@pytest.mark.parametrize(("inputs", "outputs"), [(416, 288), (32, 96)])
def test_linear_rounds_its_operands_as_defined(device, dtype, recipe, transposed, inputs, outputs):
    problem = linear_problem(device, dtype, COUNTS, inputs, outputs, spare=3, transposed=transposed)
    # So that no expert's tensor scale could pass for another's.
    problem.tensors["w"].mul_(torch.linspace(0.5, 2, len(COUNTS), device=device)[:, None, None])
    assert_matches_reference(problem.under(recipe))


@recipes
@layouts
def test_linear_by_every_route(device, recipe, route, transposed):
    problem = linear_problem(device, torch.bfloat16, COUNTS, 288, 160, transposed=transposed)
    assert_matches_reference(problem.by(route).under(recipe))


def test_the_judge_tells_the_recipes_apart():
    problem = linear_problem("cpu", torch.bfloat16, [70, 130])
    for run, judged in ((None, MXFP8()), (MXFP8(), NEAREST), (PLAIN, NEAREST)):
        with pytest.raises(AssertionError):
            assert_matches_reference(problem.under(judged), problem.under(run).run())


@recipes
def test_float32_on_the_cpu(recipe):
    assert_matches_reference(linear_problem("cpu", torch.float32, COUNTS, 96, 160).under(recipe))


def test_the_largest_float16_stays_finite(device):
    problem = linear_problem(device, torch.float16, [40], 32, 32).replace(
        bias=None, bias_scale=None
    )
    problem.tensors["x"].fill_(65504)
    problem.tensors["w"].copy_(torch.eye(32) / 2)
    assert (problem.under(MXFP8()).forward() == 65504 / 2).all()


@pytest.mark.parametrize(
    ("width", "interleave"), [(128, None), (32, None), (320, None), (160, 1), (288, 32), (96, 24)]
)
def test_an_mlp_in_mxfp8_row_by_row(device, dtype, width, interleave):
    """It is exact up to h and dz, so that those are quantized as in the reference."""
    activation = polynomial_glu(interleave)
    problem = mlp_problem(device, dtype, COUNTS, 160, width, activation=activation, **EXACT)
    assert_matches_reference(problem.under(MXFP8()))


@recipes
@pytest.mark.parametrize(
    "activation",
    [moefuse.SwiGLU(), moefuse.SwiGLU(32), moefuse.GeGLU(1), moefuse.ReLU2()],
    ids=repr,
)
def test_an_mlp_on_normal_data(device, dtype, recipe, activation):
    problem = mlp_problem(device, dtype, [300, 0, 205], 416, 384, activation=activation, spare=3)
    results = problem.under(recipe).run()
    assert_follows_recipe(problem, recipe, results)
    if not isinstance(activation, moefuse.GeGLU):  # which has no op
        assert_bits_of_unfused(problem.under(recipe), results)


@recipes
@layouts
def test_every_route_gives_the_same_bits(device, recipe, route, transposed):
    problem = mlp_problem(device, torch.bfloat16, COUNTS, 160, 96, transposed=transposed)
    results, expected = problem.by(route).under(recipe).run(), problem.under(recipe).run()
    torch.testing.assert_close(results.pop("probs"), expected["probs"], rtol=1e-4, atol=1e-4)
    if route.startswith("gate-up"):  # whose halves are summed one after the other
        torch.testing.assert_close(results.pop("x"), expected["x"], rtol=2**-7, atol=1e-5)
    assert_same_bits(results, expected)


@recipes
@pytest.mark.parametrize("route", ["packed", "discrete", "ops main_grad"])
def test_many_experts(device, recipe, route):
    counts = [(37 * expert) % 83 for expert in range(300)]
    assert_matches_reference(
        linear_problem(device, torch.bfloat16, counts, 64, 32).by(route).under(recipe)
    )


@pytest.mark.large
@recipes
def test_a_large_batch_has_the_bits_of_its_experts_alone(gpu, recipe):
    """Only in a large one does a thread block of a quantizer take several patches."""
    counts = [9500, 0, 8201, 777] * 2
    problem = linear_problem(gpu, torch.bfloat16, counts, 1888, 1760).under(recipe)
    problem = problem.replace(bias=None, bias_scale=None)
    whole, rows = problem.run(), slice(sum(counts) - 777, None)
    alone = problem.take_rows(rows, [777]).replace(w=problem.tensors["w"][-1:]).run()
    assert_same_bits(alone, {"y": whole["y"][rows], "x": whole["x"][rows], "w": whole["w"][-1:]})


# ---- Stochastic rounding ----


def test_gradients_follow_the_seed(device, dtype):
    problem = mlp_problem(device, dtype, [70, 0, 130], 96, 64).under(NVFP4())
    torch.manual_seed(1)
    first, second = problem.run(), problem.run()
    for route in ("packed", "ops main_grad"):  # the second rounds to codes, and expands them later
        torch.manual_seed(1)
        assert_same_bits(problem.by(route).run(), first)
    assert torch.equal(first["y"], problem.under(NEAREST).forward())
    assert not any(torch.equal(first[name], second[name]) for name in ("x", "w1", "w2"))


def test_gradients_are_unbiased_in_dy(device):
    """x and w are exact in NVFP4, so the error of the mean of n steps falls as 1 / sqrt(n)."""
    problem = linear_problem(device, torch.bfloat16, [48, 80], 64, 64)
    problem = problem.replace(**{name: problem.tensors[name].sign() for name in ("x", "w")})
    exact, steps = problem.expected(), 64
    torch.manual_seed(0)
    runs = [problem.under(NVFP4(hadamard=False)).run() for _ in range(steps)]
    for name in ("x", "w"):
        errors = torch.stack([run[name].cpu() - exact[name] for run in runs])
        assert errors.mean(0).norm() < 1.5 * errors[0].norm() / steps**0.5


def test_a_graph_rounds_anew_in_each_replay(gpu):
    problem = mlp_problem(gpu, torch.bfloat16, [70, 130]).under(NVFP4())
    counts, graph = torch.tensor(problem.counts, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = problem.run(counts)
    torch.manual_seed(5)
    expected = [problem.run(), problem.run()]
    torch.manual_seed(5)
    for results in expected:
        graph.replay()
        assert_same_bits(captured, results)


# ---- Weights that the caller has quantized ----


def both_ways(w):
    return WeightCopies(quantize(w, "mxfp8"), quantize(w, "mxfp8", columnwise=True))


def square(w, **options):
    return quantize(w, "nvfp4_16x16", **options)


def with_awkward_strides(q):
    wider = q.data.new_empty(*q.data.shape[:-1], q.data.shape[-1] + 8)[..., :-8]
    return q._with(data=wider.copy_(q.data), source=q.source)


# Each has the values that the recipe would make.
FORMS = {
    "mxfp8": (MXFP8(), both_ways),
    "mxfp8 lists": (
        MXFP8(),
        lambda w: WeightCopies(
            *([quantize(m, "mxfp8", columnwise=c) for m in w] for c in (False, True))
        ),
    ),
    "nvfp4": (NEAREST, square),
    "nvfp4 swizzled": (NEAREST, lambda w: square(w).swizzled()),
    "nvfp4 columnwise": (NEAREST, lambda w: square(w, columnwise=True)),
    "nvfp4 list": (NEAREST, lambda w: [square(matrix) for matrix in w]),
    "nvfp4 columnwise list": (NEAREST, lambda w: [square(m, columnwise=True) for m in w]),
    "nvfp4 awkward": (NEAREST, lambda w: with_awkward_strides(square(w, columnwise=True))),
}


def run_on(form, problem, gate_up=False):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in problem.tensors.items()}
    arguments = {**leaves, "counts": problem.counts, "recipe": problem.recipe}
    if problem.activation is None:
        y = moefuse.grouped_linear(**{**arguments, "w": form(leaves["w"])})
    else:
        w1 = GateUp(*map(form, leaves["w1"].chunk(2, 1))) if gate_up else form(leaves["w1"])
        weights = {"w1": w1, "w2": form(leaves["w2"]), "activation": problem.activation}
        y = moefuse.grouped_mlp(**{**arguments, **weights})
    return results_of(y, leaves, problem.dy)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("interleave", [None, 24])
def test_quantized_weights_give_the_bits_of_quantizing_on_every_call(
    device, dtype, form, interleave
):
    recipe, form = FORMS[form]
    linear = linear_problem(device, dtype, [70, 0, 130], 288, 160).under(recipe)
    mlp = mlp_problem(device, dtype, [70, 0, 130], 288, 192, activation=moefuse.SwiGLU(interleave))
    assert_same_bits(run_on(form, linear), linear.run())
    assert_same_bits(run_on(form, mlp.under(recipe)), mlp.under(recipe).run())
    if recipe == MXFP8() and interleave is None:
        mlp = mlp.by("gate-up").under(recipe)
        assert_same_bits(run_on(form, mlp, gate_up=True), mlp.run())


@pytest.mark.parametrize(
    ("recipe", "form"),
    [
        (MXFP8(), lambda w: quantize(w, "mxfp8")),
        (MXFP8(), lambda w: quantize(w, "mxfp8", columnwise=True)),
        (MXFP8(), lambda w: to_mxfp8(quantize(w, "fp8_128x128"))),
        (MXFP8(), lambda w: to_mxfp8(quantize(w, "fp8_128x128", columnwise=True))),
        (NEAREST, lambda w: quantize(w, "nvfp4")),
    ],
)
def test_both_passes_multiply_by_the_values_of_a_single_copy(device, recipe, form):
    problem = linear_problem(device, torch.bfloat16, [70, 0, 130], 288, 160)
    q = form(problem.tensors["w"])
    problem = problem.replace(x=problem.tensors["x"].sign(), dy=problem.dy.sign())  # exact in both
    results = run_on(form, problem.under(recipe))
    del results["w"]
    expected = problem.replace(w=q.dequantize()).expected()
    for name in ("y", "x"):
        torch.testing.assert_close(
            results[name].cpu().double(), expected[name], rtol=2**-8, atol=1e-5
        )


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_more_quantized_matrices_than_one_launch_packs(device, format):
    problem = linear_problem(device, torch.bfloat16, [2] * 260, 32, 32)
    problem = problem.under(MXFP8() if format == "mxfp8" else NEAREST)
    stack = run_on(lambda w: quantize(w, format), problem)
    assert_same_bits(run_on(lambda w: [quantize(m, format) for m in w], problem), stack)


@pytest.mark.parametrize(("format", "recipe"), [("mxfp8", MXFP8()), ("nvfp4", NEAREST)])
def test_a_nan_in_a_quantized_weight_shows(device, format, recipe):
    problem = linear_problem(device, torch.bfloat16, [70, 30], 64, 64).under(recipe)
    problem.tensors["w"][1, 5, 7] = torch.nan
    results = run_on(lambda w: quantize(w, format), problem)
    assert results["y"][70:, 5].isnan().all()
    assert results["x"][70:, 7].isnan().all()
    assert results["y"][:70].isfinite().all()


X, W1, W2 = torch.ones(8, 32), torch.ones(2, 64, 32), torch.ones(2, 32, 32)
MX, FP4 = quantize(W2, "mxfp8"), square(W2)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"w2": MX, "recipe": None},
            TypeError,
            "w2: expected float32, as there is no recipe, got MXFP8",
        ),
        ({"w2": FP4}, TypeError, "w2: .* the format of the MXFP8 recipe, got NVFP4"),
        ({"w2": quantize(W2, "fp8_128x128")}, TypeError, "w2: .* MXFP8 recipe, got FP8 blocks"),
        ({"w2": MX, "recipe": moefuse.FP8Block()}, TypeError, "w2: .* FP8 block recipe, got MXFP8"),
        ({"w1": GateUp(FP4, FP4), "recipe": NVFP4()}, ValueError, "w1: .* quantized as one tensor"),
        ({"w1": GateUp(MX, W2)}, TypeError, "w1_up: expected a quantized weight"),
        (
            {"w1": GateUp(MX, quantize(W2, "mxfp8", columnwise=True))},
            ValueError,
            "w1_up: expected blocks that run as the gate's do",
        ),
        ({"w2": WeightCopies(MX, MX)}, ValueError, "w2.columnwise: expected columnwise mxfp8"),
        (
            {"w2": square(W2, columnwise=True, hadamard=True)},
            ValueError,
            "w2: .* without the Hadamard",
        ),
        ({"w2": square(W2[:, :24], columnwise=True)}, ValueError, "w2: .* multiples of 32"),
        ({"w2": FP4.data, "recipe": NVFP4()}, TypeError, "w2: expected float32, as x, got uint8"),
        ({"x": torch.ones(8, 48)}, ValueError, "x: .* multiple of 32 .* MXFP8 recipe, got 48"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    arguments = {"x": X, "w1": W1, "w2": W2, "counts": [3, 5], "recipe": MXFP8()}
    with pytest.raises(error, match=message):
        moefuse.grouped_mlp(**{**arguments, **changes})
