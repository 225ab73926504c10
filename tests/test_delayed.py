"""Weight gradients that wait for backward_dw()."""

import copy
import gc
import weakref

import pytest
import torch

from judge import assert_equals_reference, assert_matches_reference, assert_same_bits
from models import Model
from moefuse import ops
from problems import exact_mlp, mlp_problem


def delayed_model(problem, **options):
    return Model(problem, delay_wgrad_compute=True, **options)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("counts", "spare"), [([70, 0, 130], 5), ([0, 0], 0)])
def test_the_same_bits_but_later(device, fused, packed, transposed, counts, spare):
    problem = mlp_problem(
        device, torch.bfloat16, counts, 72, 40, spare=spare, transposed=transposed
    )
    at_once = Model(problem, fused=fused, packed=packed)
    model = delayed_model(problem, fused=fused, packed=packed)
    assert torch.equal(model.step(), at_once.step())
    assert_same_bits(model.other_gradients(), at_once.other_gradients())
    assert all(weight.grad is None for weight in model.weights())

    model.mlp[2].backward_dw()
    assert all(weight.grad is None for weight in model.weights(model.mlp[0]))
    model.mlp[0].backward_dw()
    assert_same_bits(model.weight_gradients(), at_once.weight_gradients())


@pytest.mark.parametrize("attribute", ["grad", "main_grad"])
def test_microbatches_run_oldest_first_and_add_up(device, fused, packed, attribute):
    first = exact_mlp(device)
    second = first.with_counts([0, 150, 50])
    main_grad = torch.float32 if attribute == "main_grad" else None
    model = delayed_model(first, fused=fused, packed=packed, main_grad=main_grad)
    model.step()
    model.counts = torch.tensor(second.counts, device=device)
    model.step()

    totals = {"w1": 0, "w2": 0}
    for problem in (first, second):
        model.backward_dw()
        exact, actual = problem.expected(every_rounding=True), model.weight_gradients(attribute)
        for name, gradient in actual.items():
            totals[name] = (totals[name] + exact[name]).to(gradient.dtype)
            assert torch.equal(gradient.cpu(), totals[name])
    model.backward_dw()
    assert_same_bits(model.weight_gradients(attribute), actual)


def test_some_weights_already_have_a_grad(device):
    problem = exact_mlp(device)
    model = delayed_model(problem)
    model.mlp[0].weight2.grad = torch.ones_like(model.mlp[0].weight2)
    model.step()
    model.backward_dw()
    expected = problem.expected(every_rounding=True)["w1"]
    expected[2] += 1
    assert torch.equal(model.weight_gradients()["w1"].cpu(), expected.bfloat16())


def test_float32_parameters_under_autocast(device, dtype, fused):
    problem = exact_mlp(device, dtype)
    wide = problem.in_float32()
    model = delayed_model(wide, fused=fused)
    with torch.autocast(device.type, dtype):
        y = model.output()
    y.backward(problem.dy)
    model.backward_dw()
    assert {weight.grad.dtype for weight in model.weights()} == {torch.float32}
    assert_equals_reference(problem, model.weight_gradients())


def test_hooks_fire_after_each_gradient_and_not_for_none(device, fused):
    model, seen = delayed_model(exact_mlp(device), fused=fused), []
    fc1 = model.mlp[0]
    for label in "ab":
        fc1.register_wgrad_accumulation_and_reduce_hooks(
            lambda label=label: seen.append((label, fc1.weight0.grad is not None))
        )
    fc1.backward_dw()
    model.step()
    model.mlp[2].backward_dw()
    assert not seen
    fc1.backward_dw()
    fc1.backward_dw()
    assert seen == [("a", True), ("b", True)]


def test_flags_and_placeholders_come_with_backward(device, fused):
    problem = exact_mlp(device)
    model = delayed_model(problem, fused=fused, main_grad=torch.float32)
    for weight in model.weights():
        weight.grad_added_to_main_grad, weight.overwrite_main_grad = False, True
        weight.main_grad.fill_(7)
    model.step()
    for weight in model.weights():
        assert weight.grad_added_to_main_grad
        assert weight.grad is not None
        assert (weight.main_grad == 7).all()
        weight.overwrite_main_grad = False  # for the next microbatch
    model.backward_dw()
    assert_equals_reference(problem, model.weight_gradients("main_grad"))


def test_weights_are_marked_however_they_come(packed):
    def marks(op):
        return {
            name[0]: getattr(parameter, "skip_backward_post_hook", False)
            for name, parameter in op.named_parameters()
        }

    options = {"single_grouped_weight": packed, "device": "meta"}
    op = ops.GroupedLinear(1, 8, 8, delay_wgrad_compute=True, **options)
    assert op.need_backward_dw()
    assert marks(op) == marks(copy.deepcopy(op)) == {"w": True, "b": False}
    assert marks(op.to_empty(device="cpu")) == {"w": True, "b": False}
    op.load_state_dict(op.state_dict(), assign=True)
    assert marks(op) == {"w": True, "b": False}
    plain = ops.GroupedLinear(1, 8, 8, **options)
    assert not plain.need_backward_dw()
    assert marks(plain) == {"w": False, "b": False}


def test_frozen_weights_queue_nothing(device, fused):
    model, fired = delayed_model(exact_mlp(device), fused=fused).requires_grad_(False), []
    model.mlp[0].register_wgrad_accumulation_and_reduce_hooks(lambda: fired.append(True))
    model.step()
    model.backward_dw()
    assert not fired


@pytest.mark.parametrize("name", ["input", "output gradient", "split_sizes"])
def test_an_operand_changed_meanwhile_is_noticed(device, name):
    model = delayed_model(exact_mlp(device))
    model.step()
    operands = {"input": model.inputs["x"], "output gradient": model.problem.dy}
    operands.get(name, model.counts).detach().zero_()
    with pytest.raises(RuntimeError, match=f"{name} was modified in place"):
        model.backward_dw()


def test_operands_are_released(device):
    model = delayed_model(exact_mlp(device))
    dy = model.problem.dy.clone()
    storage = weakref.ref(dy.untyped_storage())
    model.output().backward(dy)
    del dy
    gc.collect()
    assert storage() is not None
    model.backward_dw()
    assert storage() is None


def test_computed_weights_have_no_grad_to_fill(device):
    model = delayed_model(exact_mlp(device), packed=True)
    torch.nn.utils.parametrize.register_parametrization(model.mlp[0], "weight", torch.nn.Tanh())
    with pytest.raises(ValueError, match="delay_wgrad_compute: expected weights that are leaves"):
        model.output()


def test_on_another_stream(gpu):
    problem = mlp_problem(gpu, torch.bfloat16, [700, 300])
    model, side = delayed_model(problem), torch.cuda.Stream()
    model.step()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        model.backward_dw()
    for width in (256, 512) * 4:  # would take the blocks of h and dz, if those were free
        torch.full((1000, width), torch.nan, device=gpu, dtype=torch.bfloat16)
    torch.cuda.synchronize()
    assert_matches_reference(problem, model.weight_gradients())
