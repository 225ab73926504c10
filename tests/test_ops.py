"""The ops as modules: arguments, parameters, checkpoints, and activations on their own."""

import contextlib
import copy
import io
import re

import pytest
import torch

import moefuse
import reference
import routes
from judge import TOLERANCES, assert_equals_reference, assert_rows_close, assert_same_bits
from models import Model
from moefuse import ops
from problems import Normal, exact_mlp


def make_mlp(packed=False, **options):
    options = {"single_grouped_weight": packed, "single_grouped_bias": packed, **options}
    return ops.Sequential(
        ops.GroupedLinear(2, 16, 48, **options),
        ops.ScaledSwiGLU(),
        ops.GroupedLinear(2, 24, 16, **options),
    )


def run(mlp, device):
    x, counts = Normal(device, torch.bfloat16).matrix(30, 16), [10, 20]
    return mlp(x, counts, torch.ones(30, device=device), counts)


# ---- Parameters ----


def test_initial_values():
    torch.manual_seed(0)
    op = ops.GroupedLinear(3, 256, 512, device="cpu")
    weights = torch.stack([op.weight0, op.weight1, op.weight2]).detach()
    assert weights.dtype == torch.float32
    assert 0.999 / 16 < weights.abs().max() <= 1 / 16
    assert weights.std() == pytest.approx(1 / 16 / 3**0.5, rel=0.01)
    assert not torch.equal(op.weight0, op.weight1)
    assert not op.bias2.any()
    torch.manual_seed(0)
    packed = ops.GroupedLinear(3, 256, 512, device="cpu", single_grouped_weight=True)
    assert torch.equal(packed.weight, weights)


def test_the_default_device_is_a_gpu_if_there_is_one():
    expected = "cuda" if torch.cuda.is_available() else "cpu"
    assert ops.GroupedLinear(1, 8, 8).weight0.device.type == expected
    with torch.device("meta"):
        assert ops.GroupedLinear(1, 8, 8).weight0.is_meta


def test_weights_are_drawn_within_the_rng_tracker():
    class Tracker:
        @contextlib.contextmanager
        def fork(self):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(5)
                yield

    state = torch.get_rng_state()
    op = ops.GroupedLinear(2, 8, 8, device="cpu", rng_state_tracker_function=Tracker)
    assert torch.equal(op.weight0, op.weight1)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("how", ["to_empty", "assign", "first call"])
def test_construction_on_the_meta_device(device, packed, how):
    torch.manual_seed(0)
    real = make_mlp(packed, device=device, dtype=torch.bfloat16)
    mlp = make_mlp(packed, device="meta", dtype=torch.bfloat16)
    parameters = list(mlp.parameters())
    parameters[0].allreduce = False
    assert run(mlp, "meta").shape == (30, 16)
    torch.manual_seed(0)
    if how == "to_empty":
        mlp.to_empty(device=device)
        mlp[0].reset_parameters()
        mlp[2].reset_parameters()
    elif how == "assign":
        mlp.load_state_dict(real.state_dict(), assign=True)
    assert torch.equal(run(mlp, device), run(real, device))
    if how == "first call":
        assert all(a is b for a, b in zip(parameters, mlp.parameters(), strict=True))
        assert parameters[0].allreduce is False


def test_scale_bias_takes_no_input_without_a_bias():
    op = ops.GroupedLinear(2, 16, 8, bias=False, scale_bias=True, device="cpu")
    assert (op.num_extra_inputs, op.has_bias, op.bias0) == (1, False, None)
    assert ops.Sequential(op)(torch.ones(3, 16), [1, 2]).shape == (3, 8)


def test_the_input_is_cast_to_the_weights(device, fused):
    problem = exact_mlp(device)
    model = Model(problem.replace(x=problem.tensors["x"].float()), fused=fused)
    y = model.step()
    assert (y.dtype, model.inputs["x"].grad.dtype) == (torch.bfloat16, torch.float32)
    assert_equals_reference(problem, {"y": y, "x": model.inputs["x"].grad.bfloat16()})


@pytest.mark.parametrize("counts_type", [torch.int16, torch.uint8, torch.float32])
def test_split_sizes_are_cast(device, counts_type):
    problem = exact_mlp(device)
    model = Model(problem)
    model.counts = model.counts.to(counts_type)
    assert_equals_reference(problem, {"y": model.step()})


def test_weights_changed_behind_autograd_are_used(device, fused, packed):
    problem = exact_mlp(device)
    model = Model(problem, fused=fused, packed=packed)
    model.output()
    for weight in model.weights(model.mlp[0]):
        weight.data.mul_(2)
    for weight in model.weights(model.mlp[2]):
        weight.data = -weight.data.mT.contiguous().mT
    changed = problem.replace(w1=2 * problem.tensors["w1"], w2=-problem.tensors["w2"])
    assert_equals_reference(changed, {"y": model.step()})


def test_copies_are_independent(device):
    problem = exact_mlp(device)
    model = Model(problem, delay_wgrad_compute=True)
    model.output()
    file = io.BytesIO()
    torch.save(model.mlp, file)
    original = model.mlp
    for model.mlp in (
        copy.deepcopy(original),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        y = model.step()
        model.backward_dw()
        assert_equals_reference(problem, {"y": y, **model.weight_gradients()})
    assert all(parameter.grad is None for parameter in original.parameters())


# ---- Checkpoints ----


def transformer_engine_checkpoint():
    """With the keys, shapes and extra state that it writes for make_mlp()."""
    draw, state = Normal("cpu", torch.bfloat16), {}
    for key, (outputs, inputs) in (("0", (48, 16)), ("2", (16, 24))):
        state.update({f"{key}.weight{e}": draw.matrix(outputs, inputs) for e in range(2)})
        state.update({f"{key}.bias{e}": draw.matrix(outputs) for e in range(2)})
    state.update({f"{key}._extra_state": torch.empty(0, dtype=torch.uint8) for key in "012"})
    return state


def test_either_layout_loads_the_other(device, packed):
    like, checkpoint = {"device": device, "dtype": torch.bfloat16}, transformer_engine_checkpoint()
    first, second = make_mlp(packed, **like), make_mlp(not packed, **like)
    first.load_state_dict(checkpoint)
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(run(first, device), run(second, device))

    discrete, whole = (second, first) if packed else (first, second)
    assert (
        checkpoint.keys() == transformer_engine_checkpoint().keys() == discrete.state_dict().keys()
    )
    assert_same_bits({key: value.cpu() for key, value in discrete.state_dict().items()}, checkpoint)
    assert {key: tuple(value.shape) for key, value in whole[2].state_dict().items()} == {
        "weight": (2, 16, 24),
        "bias": (2, 16),
        "_extra_state": (0,),
    }


def test_extra_state_may_be_missing_or_hold_anything():
    checkpoint = transformer_engine_checkpoint()
    checkpoint["0._extra_state"] = torch.arange(200, dtype=torch.uint8)
    del checkpoint["1._extra_state"]
    mlp = make_mlp(device="cpu", dtype=torch.bfloat16)
    mlp.load_state_dict(checkpoint)
    assert torch.equal(mlp[2].weight1, checkpoint["2.weight1"])


@pytest.mark.parametrize("experts", [1, 3])
def test_another_number_of_experts_is_reported(packed, experts):
    saved = ops.GroupedLinear(experts, 8, 8, single_grouped_weight=not packed, bias=False)
    with pytest.raises(RuntimeError, match=r"(Missing|Unexpected) key.*weight"):
        ops.GroupedLinear(2, 8, 8, single_grouped_weight=packed, bias=False).load_state_dict(
            saved.state_dict()
        )


# ---- Activations on their own ----


@pytest.mark.parametrize(
    "activation",
    [
        moefuse.SwiGLU(),
        moefuse.SwiGLU(32),
        moefuse.ClampedGeGLU(1.5, interleave=1),
        moefuse.ReLU2(),
    ],
    ids=repr,
)
def test_an_activation_alone(device, dtype, activation):
    draw = Normal(device, dtype)
    z, dh = draw.matrix(2, 37, activation.inputs * 288).requires_grad_(), draw.matrix(2, 37, 288)
    scales = draw.scales(3 * 74).to(device).view(2, 37, 3)[..., 1].requires_grad_()
    h = routes.activation_op(activation)(z, scales)
    actual = h.detach(), *torch.autograd.grad(h, (z, scales), dh)
    assert [(t.shape, t.dtype) for t in actual] == [(t.shape, t.dtype) for t in (dh, z, scales)]

    z, scales = (t.detach().cpu().double().flatten(0, 1).requires_grad_() for t in (z, scales))
    h = reference.activate(z, activation) * scales[:, None]
    expected = h.detach(), *torch.autograd.grad(h, (z, scales), dh.cpu().double().flatten(0, 1))
    for label, got, wanted in zip(("h", "dz", "dscales"), actual, expected, strict=True):
        rows = got.cpu().double().view(74, -1), wanted.view(74, -1)
        assert_rows_close(label, *rows, TOLERANCES[got.dtype])


def test_an_activation_follows_autocast(device, dtype):
    z, scales = Normal(device, dtype).matrix(5, 16), torch.ones(5, device=device)
    with torch.autocast(device.type, dtype):
        h = ops.ScaledSwiGLU()(z.float(), scales)
    assert_same_bits({"h": h}, {"h": ops.ScaledSwiGLU()(z, scales)})


# ---- Errors ----


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_groups": 0}, ValueError, "num_groups: expected 1 to 4096, got 0"),
        ({"num_groups": 10**9}, ValueError, "num_groups: expected 1 to 4096"),
        (
            {"in_features": 12},
            ValueError,
            "in_features: expected a multiple of 8 from 8 to 1048576, got 12",
        ),
        ({"out_features": 8.0}, TypeError, "out_features: expected an int, got 8.0"),
        ({"dtype": torch.float64}, ValueError, "dtype: expected float32, bfloat16 or float16"),
        ({"tp_size": 2}, TypeError, "tp_size"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        ops.GroupedLinear(**{"num_groups": 2, "in_features": 8, "out_features": 8, **arguments})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda t: {"x": None}, TypeError, "input: expected a tensor, got NoneType"),
        (lambda t: {"x": t["x"][:, :64]}, ValueError, "in_features = 72], got [200, 64]"),
        (lambda t: {"x": t["x"].long()}, TypeError, "got int64"),
        (lambda t: {"counts": [200]}, ValueError, "split_sizes: expected shape [num_groups = 3]"),
        (lambda t: {"counts": None}, TypeError, "split_sizes: expected a tensor or a list"),
        (lambda t: {"counts": [200, 1, 0]}, ValueError, "a sum of at most 200"),
        (lambda t: {"probs": t["probs"][1:]}, ValueError, "scales: expected shape [200]"),
        (lambda t: {"probs": t["probs"].to("meta")}, ValueError, "scales: expected device"),
    ],
)
def test_bad_calls(device, fused, change, error, message):
    model = Model(exact_mlp(device), fused=fused)
    with pytest.raises(error, match=re.escape(message)):
        model(**{**model.inputs, "counts": model.counts, **change(model.inputs)})


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda w: w.half(), TypeError, "[1]: expected torch.bfloat16"),
        (lambda w: w[:8], ValueError, "[1]: expected shape [80, 72]"),
        (lambda w: w.to("meta"), ValueError, "[1]: expected device"),
    ],
)
def test_an_odd_weight_is_named(device, fused, spoil, error, message):
    model = Model(exact_mlp(device), fused=fused)
    model.mlp[0].weight1 = torch.nn.Parameter(spoil(model.mlp[0].weight1.detach()))
    with pytest.raises(error, match=re.escape(message)):
        model.output()


def test_weights_must_be_frozen_together(device):
    model = Model(exact_mlp(device))
    model.mlp[2].weight1.requires_grad_(False)
    with pytest.raises(ValueError, match=re.escape("requires_grad: expected the same for all")):
        model.output()


def test_a_missing_or_surplus_scale(device):
    model = Model(exact_mlp(device))
    x, probs = model.inputs["x"], model.inputs["probs"]
    with pytest.raises(TypeError, match="scales: expected none, as scale_bias is False"):
        model.mlp[0](x, model.counts, probs)
    with pytest.raises(
        ValueError, match=re.escape("expected 4 (1 for op 0, 1 for op 1, 2 for op 2), got 3")
    ):
        model.mlp(x, model.counts, probs, model.counts)


def test_an_activation_of_an_odd_width(device):
    z, scales = torch.ones(3, 24, device=device).bfloat16(), torch.ones(3, device=device)
    with pytest.raises(ValueError, match="its width to be a multiple of 16"):
        ops.ScaledSwiGLU()(z, scales)
    with pytest.raises(ValueError, match="a multiple of 8 that divides F = 24, got 32"):
        ops.ScaledSwiGLU(32)(z.repeat(1, 2), scales)
