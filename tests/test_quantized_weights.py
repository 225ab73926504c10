"""Weights that the caller has quantized."""

import pytest
import torch

import moefuse
from judge import assert_same_bits
from moefuse import FP8Block, GateUp, QuantizedTensor, quantize
from problems import linear_problem, mlp_problem, results_of

COUNTS = [70, 0, 130]
SQUARE = "fp8_128x128"


def from_checkpoint(w, power_of_two):
    """Frozen, with scales that have no padding."""
    q = quantize(w, SQUARE, power_of_two=power_of_two)
    return QuantizedTensor(q.data, q.scales[..., : -(-w.shape[-1] // 128)].clone(), SQUARE)


def with_poisoned_padding(w, power_of_two):
    q = quantize(w, SQUARE, power_of_two=power_of_two)
    q.scales[..., -(-w.shape[-1] // 128) :] = torch.nan
    return q


def with_awkward_strides(w, power_of_two):
    q = quantize(w, SQUARE, power_of_two=power_of_two)
    wider = q.data.new_empty(*w.shape[:-1], w.shape[-1] + 8)[..., :-8]
    return QuantizedTensor(wider.copy_(q.data), q.scales, SQUARE, source=w)


FORMS = {
    "rowwise": lambda w, p: quantize(w, SQUARE, power_of_two=p),
    "columnwise": lambda w, p: quantize(w, SQUARE, columnwise=True, power_of_two=p),
    "transposed": lambda w, p: quantize(w.mT.contiguous(), SQUARE, power_of_two=p).mT,
    "discrete": lambda w, p: [quantize(matrix, SQUARE, power_of_two=p) for matrix in w],
    "poisoned padding": with_poisoned_padding,
    "awkward strides": with_awkward_strides,
}


def run(problem, form, gate_up=False, frozen=False):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in problem.tensors.items()}
    arguments = {**leaves, "counts": problem.counts, "recipe": problem.recipe}

    def prepare(w):
        return form(w, problem.recipe.power_of_two)

    if problem.activation is None:
        y = moefuse.grouped_linear(**{**arguments, "w": prepare(leaves["w"])})
    else:
        w1 = GateUp(*map(prepare, leaves["w1"].chunk(2, 1))) if gate_up else prepare(leaves["w1"])
        y = moefuse.grouped_mlp(**{**arguments, "w1": w1, "w2": prepare(leaves["w2"])})
    trained = {name: t for name, t in leaves.items() if not (frozen and name.startswith("w"))}
    return results_of(y, trained, problem.dy)


@pytest.mark.parametrize("power_of_two", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_they_give_the_bits_of_quantizing_on_every_call(device, form, power_of_two):
    linear = linear_problem(device, torch.bfloat16, COUNTS, 288, 160).under(FP8Block(power_of_two))
    mlp = mlp_problem(device, torch.bfloat16, COUNTS, 288, 192).under(FP8Block(power_of_two))
    assert_same_bits(run(linear, FORMS[form]), linear.run())
    assert_same_bits(run(mlp, FORMS[form]), mlp.run())
    assert_same_bits(run(mlp, FORMS[form], gate_up=True), mlp.by("gate-up").run())


def test_gate_and_up_whose_scales_have_different_strides(device):
    problem = mlp_problem(device, torch.bfloat16, COUNTS, 288, 192).under(FP8Block())
    forms = iter([FORMS["rowwise"], FORMS["discrete"], FORMS["rowwise"]])  # gate, up and w2
    results = run(problem, lambda *arguments: next(forms)(*arguments), gate_up=True)
    assert_same_bits(results, problem.by("gate-up").run())


def test_more_discrete_ones_than_a_kernel_carries(device):
    problem = mlp_problem(device, torch.bfloat16, [3] * 65, 64, 32).under(FP8Block())
    assert_same_bits(run(problem, FORMS["discrete"]), problem.run())


def test_training_through_a_frozen_checkpoint(device, dtype):
    problem = mlp_problem(device, dtype, COUNTS, 288, 128).under(FP8Block(power_of_two=False))
    assert_same_bits(run(problem, from_checkpoint, frozen=True), problem.run())


def test_microbatches_add_up_in_a_float32_source(device):
    problem = linear_problem(device, torch.bfloat16, COUNTS).under(FP8Block())
    master = problem.tensors["w"].float().requires_grad_()
    with torch.no_grad():
        q = quantize(master, SQUARE)
    for _ in range(2):
        problem.forward(w=q).backward(problem.dy)
    assert torch.equal(master.grad, 2 * problem.run()["w"].float())
    assert not problem.forward(w=q.detach()).requires_grad


def test_other_weights_are_quantized_anew_on_every_call(device):
    problem = linear_problem(device, torch.bfloat16, COUNTS).replace(bias=None, bias_scale=None)
    before = problem.under(FP8Block()).forward()
    problem.tensors["w"].data.mul_(2)
    assert torch.equal(problem.under(FP8Block()).forward(), 2 * before)


X, W1, W2 = torch.ones(8, 32), torch.ones(2, 64, 32), torch.ones(2, 32, 32)
Q1, Q2 = quantize(W1, SQUARE), quantize(W2, SQUARE)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"w2": Q2, "recipe": None},
            TypeError,
            "w2: expected float32, as there is no recipe, got FP8",
        ),
        (
            {"w1": quantize(W1, "fp8_1x128")},
            TypeError,
            "w1: expected format fp8_128x128 .* got fp8_1x128",
        ),
        ({"w1": GateUp(Q2, W2)}, TypeError, "w1_up: expected a quantized weight, as the gate"),
        ({"w1": GateUp(W2, Q2)}, TypeError, "w1_up: expected an unquantized weight, as the gate"),
        (
            {"w2": [quantize(W2[0], SQUARE), W2[1]]},
            TypeError,
            r"w2\[1\]: expected a QuantizedTensor",
        ),
        ({"w2": [W2[0], quantize(W2[1], SQUARE)]}, TypeError, r"w2\[1\]: .* got QuantizedTensor"),
        ({"w2": Q2.data}, TypeError, "w2: .* got float8_e4m3fn without scales"),
        ({"w2": quantize(W2[0], SQUARE)}, ValueError, r"w2: expected shape \[E, H, F\]"),
        ({"w2": quantize(W2, SQUARE, counts=[32, 32])}, ValueError, "w2: .* without counts"),
        ({"x": quantize(X, "fp8_1x128")}, TypeError, "x: expected a tensor, got QuantizedTensor"),
        ({"recipe": "fp8"}, TypeError, r"recipe: expected FP8Block\(\), .* or None, got 'fp8'"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    arguments = {"x": X, "w1": W1, "w2": W2, "counts": [3, 5], "recipe": FP8Block()}
    with pytest.raises(error, match=message):
        moefuse.grouped_mlp(**{**arguments, **changes})
