"""Bad input gets an error that names the argument, and the process stays usable."""

import dataclasses
import re

import pytest
import torch

import moefuse
from problems import linear_problem, mlp_problem

COUNTS = [10, 20]

# What to change, given the good tensors; the exception; and its message.
BAD_MLPS = [
    (lambda t: {"x": t["x"].tolist()}, TypeError, "x: expected a tensor, got list"),
    (
        lambda t: {"w2": None},
        TypeError,
        "w2: expected a tensor or a list of matrices, got NoneType",
    ),
    (lambda t: {"w2": []}, ValueError, "w2: expected a matrix for each expert, got an empty list"),
    (lambda t: {"w2": [t["w2"]]}, ValueError, "w2[0]: expected a matrix, got shape [2, 64, 24]"),
    (lambda t: {"w2": [t["w2"][0], None]}, TypeError, "w2[1]: expected a tensor, got NoneType"),
    (
        lambda t: {"w2": [t["w2"][0]]},
        ValueError,
        "w2: expected shape [E, H, F] = [2, 64, 24], got [1, 64, 24]",
    ),
    (
        lambda t: {"w2": [t["w2"][0], t["w2"][1, :8]]},
        ValueError,
        "w2[1]: expected shape [64, 24], as w2[0], got [8, 24]",
    ),
    (
        lambda t: {"w2": [t["w2"][0], t["w2"][1].half()]},
        TypeError,
        "w2[1]: expected torch.bfloat16, as w2[0], got torch.float16",
    ),
    (lambda t: {"w2": [t["w2"][0], t["w2"][1].to("meta")]}, ValueError, "w2[1]: expected device"),
    (
        lambda t: {"w2": moefuse.GateUp(*t["w2"])},
        TypeError,
        "w2: expected a tensor or a list of matrices, got GateUp",
    ),
    (
        lambda t: {"w1": moefuse.GateUp(t["w1"], t["w1"])},
        ValueError,
        "w1: expected shape [E, F, H] = [2, 24, 64], got [2, 48, 64]",
    ),
    (
        lambda t: {"w1": moefuse.GateUp(t["w1"][:, :24], t["w1"][:, :16])},
        ValueError,
        "w1_up: expected shape [E, F, H] = [2, 24, 64], got [2, 16, 64]",
    ),
    (
        lambda t: {"w1": moefuse.GateUp(t["w1"][:, :24], None)},
        TypeError,
        "w1.up: expected a tensor or a list",
    ),
    (lambda t: {"x": t["x"].to_sparse()}, TypeError, "x: expected a dense tensor"),
    (lambda t: {"counts": torch.tensor(COUNTS).to_sparse()}, TypeError, "counts: expected a dense"),
    (lambda t: {"w2": t["w2"][None, None]}, ValueError, "w2: expected shape [E, H, F], got 5 dim"),
    (lambda t: {"w2": t["w2"].view(torch.bits16)}, TypeError, "w2: expected a floating type"),
    (lambda t: {"x": t["x"][0, 0]}, ValueError, "x: expected shape [..., columns], got []"),
    (lambda t: {"x": t["x"].double()}, TypeError, "got float64"),
    (lambda t: {"x": t["x"].to(torch.int8)}, TypeError, "x: expected a floating type"),
    (lambda t: {"w1": t["w1"].half()}, TypeError, "w1: expected bfloat16, as x, got float16"),
    (lambda t: {"b2": t["b2"].float()}, TypeError, "b2: expected bfloat16, as x, got float32"),
    (
        lambda t: {"probs": t["probs"].long()},
        TypeError,
        "probs: expected a floating type, got int64",
    ),
    (lambda t: {"w1": t["w1"].to("meta")}, ValueError, "w1: expected device"),
    (
        lambda t: {"x": t["x"][:, :60]},
        ValueError,
        "x: expected H to be a multiple of 8 from 8 to 1048576, got 60",
    ),
    (lambda t: {"w2": t["w2"][..., :20]}, ValueError, "w2: expected F to be a multiple of 8"),
    (lambda t: {"w1": t["w1"][0]}, ValueError, "w1: expected shape [E, 2F, H], got [48, 64]"),
    (
        lambda t: {"w1": t["w1"][None]},
        ValueError,
        "w1: expected shape [E, 2F, H], got 4 dimensions",
    ),
    (
        lambda t: {"w1": t["w1"].mT},
        ValueError,
        "w1: expected shape [E, 2F, H] = [2, 48, 64], got [2, 64, 48]",
    ),
    (
        lambda t: {"w2": t["w2"][:1]},
        ValueError,
        "w2: expected shape [E, H, F] = [2, 64, 24], got [1, 64, 24]",
    ),
    (lambda t: {"w1": t["w1"][:0]}, ValueError, "w1: expected 1 to 4096 experts, got 0"),
    (lambda t: {"b1": t["b1"][0]}, ValueError, "b1: expected shape [E, 2F] = [2, 48], got [48]"),
    (
        lambda t: {"probs": t["probs"][1:]},
        ValueError,
        "probs: expected shape [30], one value per row of x, got [29]",
    ),
    (lambda t: {"probs": t["probs"].view(15, 2)}, ValueError, "probs: expected shape [30]"),
    (lambda t: {"b2": None}, ValueError, "bias_scale: expected b2 for it to scale, got none"),
    (lambda t: {"counts": [30]}, ValueError, "counts: expected shape [E] = [2], got [1]"),
    (lambda t: {"counts": [[10, 20]]}, ValueError, "counts: expected shape [E], got [1, 2]"),
    (lambda t: {"counts": [10.0, 20.0]}, TypeError, "counts: expected int32 or int64, got float32"),
    (lambda t: {"counts": "10,20"}, TypeError, "counts: expected a tensor or a list of ints"),
    (
        lambda t: {"counts": [20, -1]},
        ValueError,
        "counts[1]: expected 0 to 30 (the rows of x), got -1",
    ),
    (lambda t: {"counts": [2**32, 1]}, ValueError, "counts[0]: expected 0 to 30"),
    (
        lambda t: {"counts": [20, 11]},
        ValueError,
        "counts: expected a sum of at most 30 (the rows of x), got 31",
    ),
    (
        lambda t: {"counts": torch.empty(2, dtype=torch.int64, device="meta")},
        ValueError,
        "counts: expected device",
    ),
]

# Views that would take terabytes if they were copied before they were checked.
PAST_THE_LIMITS = [
    ((2**30 + 1, 4096), (1, 8, 4096), "x: expected at most 1073741824 rows, got 1073741825"),
    ((2**20, 2**20 + 8), (1, 8, 2**20 + 8), "from 8 to 1048576, got 1048584"),
    ((8, 2**15), (4097, 2**15, 2**15), "w: expected 1 to 4096 experts, got 4097"),
]


@pytest.fixture
def problem(device):
    return mlp_problem(device, torch.bfloat16, COUNTS, 64, 24)


@pytest.mark.parametrize(
    ("change", "error", "message"), BAD_MLPS, ids=[case[2] for case in BAD_MLPS]
)
def test_bad_mlp(problem, change, error, message):
    expected = problem.forward()
    with pytest.raises(error, match=re.escape(message)):
        problem.forward(**change(problem.tensors))
    assert torch.equal(problem.forward(), expected)


@pytest.mark.parametrize(
    ("activation", "error", "message"),
    [
        ("swiglu", TypeError, "expected SwiGLU"),
        (moefuse.SwiGLU, TypeError, "expected SwiGLU"),
        (moefuse.SwiGLU(0), ValueError, "got 0"),
        (moefuse.SwiGLU(2**32 + 1), ValueError, "got 4294967297"),
        (moefuse.SwiGLU(4), ValueError, "a multiple of 8 that divides F = 24, got 4"),
        (moefuse.SwiGLU(16), ValueError, "a multiple of 8 that divides F = 24, got 16"),
        (moefuse.SwiGLU(8.0), TypeError, "interleave to be an int"),
        (moefuse.ClampedGeGLU(limit=-1), ValueError, "a positive limit"),
        (moefuse.ClampedGeGLU(limit=None), TypeError, "limit to be a number"),
        (moefuse.ClampedGeGLU(alpha=torch.nan), ValueError, "a finite alpha"),
    ],
)
def test_bad_activation(problem, activation, error, message):
    with pytest.raises(error, match=f"activation: .*{message}"):
        dataclasses.replace(problem, activation=activation).forward()


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        (moefuse.SwiGLU(8), "no interleave, as gate and up are separate"),
        (moefuse.ReLU2(), "a gate"),
    ],
)
def test_activations_that_do_not_go_with_gate_up(problem, activation, message):
    with pytest.raises(ValueError, match=f"activation: expected {message}"):
        dataclasses.replace(problem, activation=activation, route="gate-up").forward()


def test_a_gated_weight_for_an_activation_without_a_gate(problem):
    with pytest.raises(ValueError, match=re.escape("w1: expected shape [E, F, H] = [2, 24, 64]")):
        dataclasses.replace(problem, activation=moefuse.ReLU2()).forward()


def test_bad_linear(device):
    problem = linear_problem(device, torch.bfloat16, COUNTS, 64, 24)
    with pytest.raises(
        ValueError, match=re.escape("w: expected shape [E, out, in] = [2, 64, 64], got [2, 64, 24]")
    ):
        problem.forward(w=problem.tensors["w"].mT)
    with pytest.raises(
        ValueError, match=re.escape("bias: expected shape [E, out] = [2, 24], got [1, 24]")
    ):
        problem.forward(bias=problem.tensors["bias"][:1])


@pytest.mark.parametrize(("x_shape", "w_shape", "message"), PAST_THE_LIMITS)
def test_sizes_past_the_limits(device, x_shape, w_shape, message):
    one = torch.ones((), device=device, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=message):
        moefuse.grouped_linear(one.expand(x_shape), one.expand(w_shape), [0] * w_shape[0])


def test_float32_on_a_gpu(gpu):
    with pytest.raises(
        TypeError, match=r"x: expected bfloat16 or float16 on a GPU .*, got float32"
    ):
        mlp_problem(gpu, torch.float32, COUNTS).forward()


@pytest.mark.parametrize("name", ["w1", "probs", "b2"])
def test_mixed_devices(gpu, name):
    problem = mlp_problem(gpu, torch.bfloat16, COUNTS)
    with pytest.raises(ValueError, match=f"{name}: expected device cuda:0, as x, got cpu"):
        problem.forward(**{name: problem.tensors[name].cpu()})
