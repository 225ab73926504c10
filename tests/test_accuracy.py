"""Random data against the FP64 reference."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moefuse
from judge import assert_equals_reference, assert_matches_reference, assert_same_bits
from problems import exact_mlp, linear_problem, mlp_problem
from routes import ROUTES

COUNTS = [1, 0, 127, 129, 44]

all_counts = st.lists(
    st.one_of(st.integers(0, 3), st.integers(0, 400), st.sampled_from([63, 64, 65, 128, 256, 257])),
    min_size=1,
    max_size=9,
)
widths = st.integers(1, 72).map(lambda vectors: 8 * vectors)


def dtypes_of(device):
    return st.sampled_from(
        [torch.bfloat16, torch.float16] + [torch.float32] * (device.type == "cpu")
    )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("interleave", [None, 1, 32])
@pytest.mark.parametrize(
    "kind",
    [moefuse.SwiGLU(), moefuse.ClampedGeGLU(limit=1.5), moefuse.GeGLU()],
    ids=["swiglu", "clamped", "geglu"],
)
def test_activations(device, dtype, kind, interleave, transposed):
    activation = dataclasses.replace(kind, interleave=interleave)
    assert_matches_reference(
        mlp_problem(device, dtype, COUNTS, activation=activation, transposed=transposed)
    )


@pytest.mark.parametrize("route", ["packed", "ops unfused"])
def test_the_activation_without_a_gate(device, dtype, route):
    assert_matches_reference(
        mlp_problem(device, dtype, COUNTS, activation=moefuse.ReLU2()).by(route)
    )


@pytest.mark.parametrize("make", [linear_problem, mlp_problem])
@pytest.mark.parametrize("transposed", [False, True])
def test_float32_on_the_cpu(make, transposed, route):
    assert_matches_reference(
        make("cpu", torch.float32, [500, 0, 3], 520, 264, spare=2, transposed=transposed).by(route)
    )


@pytest.mark.parametrize("activation", [moefuse.GeGLU(), moefuse.ReLU2()], ids=repr)
def test_other_activations_to_float32_precision(activation):
    """Close enough to tell the tanh form of GELU from the exact one."""
    assert_matches_reference(mlp_problem("cpu", torch.float32, COUNTS, activation=activation))


@pytest.mark.parametrize("route", ["packed", "gate-up", "ops unfused"])
@pytest.mark.parametrize(("hidden", "width"), [(2880, 2880), (2816, 704)])
@pytest.mark.large
def test_real_widths_that_fill_no_tile(device, hidden, width, route):
    assert_matches_reference(mlp_problem(device, torch.bfloat16, [130, 5], hidden, width).by(route))


@settings(max_examples=60)
@given(
    counts=all_counts,
    hidden=widths,
    width=widths,
    spare=st.sampled_from([0, 1, 150]),
    data=st.data(),
)
def test_any_mlp(device, counts, hidden, width, spare, data):
    runs = [None, 1, *(run for run in range(8, width + 1, 8) if width % run == 0)]
    interleave = data.draw(st.sampled_from(runs))
    activations = [moefuse.SwiGLU(interleave), moefuse.ClampedGeGLU(1.5, 1.0, 0.5, interleave)]
    problem = mlp_problem(
        device,
        data.draw(dtypes_of(device)),
        counts,
        hidden,
        width,
        activation=data.draw(st.sampled_from(activations)),
        spare=spare,
        transposed=data.draw(st.booleans()),
    )
    absent = data.draw(st.sets(st.sampled_from(["probs", "b1", "b2", "bias_scale"])))
    if "b2" in absent:
        absent.add("bias_scale")
    # In an expert of a few rows or columns, one value of z or dh can decide a row of a gradient.
    # On a coarse grid their sums are exact, so they are rounded just as the reference rounds them.
    for tensor in (problem.dy, *(problem.tensors[name] for name in ("x", "w1", "w2", "b1"))):
        tensor.copy_((tensor * 128).round() / 128)
    assert_matches_reference(problem.replace(**dict.fromkeys(absent)), every_rounding=True)


@settings(max_examples=60)
@given(
    counts=all_counts,
    sizes=st.tuples(*[st.integers(1, 37).map(lambda vectors: 8 * vectors)] * 2),
    route=st.sampled_from(list(ROUTES)),
    spare=st.sampled_from([0, 1, 150]),
    transposed=st.booleans(),
    absent=st.sets(st.sampled_from(["probs", "b1", "bias_scale"])),
)
def test_any_route_is_exact(device, counts, sizes, route, spare, transposed, absent):
    problem = exact_mlp(device, torch.bfloat16, counts, *sizes, spare=spare, transposed=transposed)
    assert_equals_reference(problem.replace(**dict.fromkeys(absent)).by(route))


@settings(max_examples=40)
@given(
    counts=all_counts,
    inputs=widths,
    outputs=widths,
    spare=st.sampled_from([0, 1, 150]),
    data=st.data(),
)
def test_any_linear(device, counts, inputs, outputs, spare, data):
    dtype, transposed = data.draw(dtypes_of(device)), data.draw(st.booleans())
    problem = linear_problem(
        device, dtype, counts, inputs, outputs, spare=spare, transposed=transposed
    )
    absent = data.draw(st.sampled_from([(), ("bias_scale",), ("bias", "bias_scale")]))
    assert_matches_reference(problem.replace(**dict.fromkeys(absent)))


@pytest.mark.parametrize(
    ("gate", "up", "value", "by_gate", "by_up"),
    [
        (7, 7, 55.999625, 8.000585, 6.999953),
        (8, -7, -41.999719, 0, 6.999953),
        (1, -8, -5.074775, -6.406678, 0),
        (-9, 1, -4.007e-6, -6.374e-6, -2.003e-6),
    ],
)
def test_the_clamp_passes_gradients_at_its_limit(device, gate, up, value, by_gate, by_up):
    like = {"device": device, "dtype": torch.bfloat16}
    b1 = torch.tensor([[gate] * 8 + [up] * 8], **like, requires_grad=True)
    x, w1, w2 = torch.zeros(1, 8, **like), torch.zeros(1, 16, 8, **like), torch.eye(8, **like)[None]
    y = moefuse.grouped_mlp(x, w1, w2, [1], b1=b1, activation=moefuse.ClampedGeGLU())
    y.sum().backward()
    actual = [y[0, 0].item(), b1.grad[0, 0].item(), b1.grad[0, 8].item()]
    assert actual == pytest.approx([value, by_gate, by_up], rel=2**-8, abs=0)


@pytest.mark.parametrize("run", [1, 32])
@pytest.mark.parametrize("route", ["packed", "ops discrete", "ops unfused"])
def test_gate_layouts_give_the_same_output(device, run, route):
    plain = mlp_problem(device, torch.bfloat16, COUNTS).by(route)
    order = torch.arange(512, device=device).view(2, -1, run).transpose(0, 1).flatten()
    interleaved = (
        mlp_problem(device, torch.bfloat16, COUNTS, activation=moefuse.SwiGLU(run))
        .replace(w1=plain.tensors["w1"][:, order], b1=plain.tensors["b1"][:, order])
        .by(route)
    )
    expected = plain.run()
    expected.update(b1=expected["b1"][:, order])
    # The sums behind the gradients of x and w1 may run in another order.
    assert_same_bits(interleaved.run(wanted=["w2", "probs", "b1"]), expected)
    assert_matches_reference(interleaved)


def test_zero_probs_still_get_their_gradient(device, dtype, route):
    problem = mlp_problem(device, dtype, COUNTS).by(route)
    assert_matches_reference(problem.replace(probs=torch.zeros_like(problem.tensors["probs"])))
