"""Weight gradients that go straight into a trainer's buffers, and the flags around them."""

import re

import pytest
import torch

from judge import assert_equals_reference, assert_same_bits
from models import Model
from problems import Exact, exact_mlp, linear_problem, mlp_problem

F32 = torch.float32
buffer_types = pytest.mark.parametrize("buffer_type", [F32, torch.bfloat16, torch.float16], ids=str)


def exact_gradients(problem):
    expected = problem.expected(every_rounding=True)
    return {name: expected[name] for name in ("w", "w1", "w2") if name in expected}


def assert_main_grads(model, expected):
    actual = {name: buffer.cpu() for name, buffer in model.weight_gradients("main_grad").items()}
    assert_same_bits(actual, {name: expected[name].to(actual[name].dtype) for name in actual})


def fill(model, value):
    for weight in model.weights():
        weight.main_grad.fill_(value)


@buffer_types
@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
@pytest.mark.parametrize(("inputs", "outputs"), [(8, 8), (72, 136), (328, 120), (520, 392)])
def test_unrounded_sums_are_added_or_stored(
    device, dtype, buffer_type, transposed, inputs, outputs
):
    """A sum that was rounded to 16 bits on its way would not be equal."""
    counts = [1, 0, 127, 129, 900]
    problem = linear_problem(
        device, dtype, counts, inputs, outputs, spare=3, transposed=transposed, data=Exact
    )
    model, exact = Model(problem, main_grad=buffer_type), exact_gradients(problem)["w"]
    earlier = Exact(device, buffer_type).matrix(*exact.shape)
    for weight, values in zip(model.weights(), earlier, strict=True):
        weight.main_grad.copy_(values)
    model.step()
    assert_main_grads(model, {"w": exact + earlier.cpu()})

    fill(model, torch.nan)
    model.weights()[0].overwrite_main_grad = True
    model.step()
    assert_main_grads(model, {"w": exact})
    assert model.weights()[0].overwrite_main_grad


@buffer_types
def test_more_tiles_than_the_gpu_has_blocks(device, buffer_type):
    counts = [(37 * expert) % 211 for expert in range(300)]
    problem = linear_problem(device, torch.bfloat16, counts, 328, 136, data=Exact)
    model = Model(problem, main_grad=buffer_type)
    fill(model, 1)
    model.step()
    assert_main_grads(model, {"w": exact_gradients(problem)["w"] + 1})


def test_a_transposed_output_gradient_is_copied_once(device, fused):
    problem = exact_mlp(device)
    model, dy = Model(problem, fused=fused, main_grad=F32), problem.dy.T.contiguous().T
    y = model.output()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True, acc_events=True) as seen:
        torch.autograd.grad(y, model.weights(), dy, allow_unused=True)
    copied = [event.input_shapes[0] for event in seen.events() if event.name == "aten::clone"]
    assert copied == [list(dy.shape)]
    assert_main_grads(model, exact_gradients(problem))


def test_microbatches_add_up_and_other_gradients_use_autograd(device, fused, packed):
    problem = exact_mlp(device)
    model = Model(problem, fused=fused, packed=packed, main_grad=F32)
    y = model.step()
    assert_equals_reference(problem, {"y": y, **model.other_gradients()})
    model.step()
    model.step()
    assert_main_grads(model, {name: 3 * dw for name, dw in exact_gradients(problem).items()})
    assert all(weight.grad is None for weight in model.weights())
    assert not any(hasattr(weight, "grad_added_to_main_grad") for weight in model.weights())


@pytest.mark.parametrize("delayed", [False, True], ids=["at once", "delayed"])
@pytest.mark.parametrize("overwrite", [False, True], ids=["add", "overwrite"])
@pytest.mark.parametrize(
    ("counts", "spare"), [([0, 162, 0, 0, 83, 0], 0), ([0, 0], 0), ([0, 0], 9)]
)
def test_empty_experts_and_batches(device, fused, packed, counts, spare, overwrite, delayed):
    problem = exact_mlp(device, counts=counts, spare=spare)
    model = Model(problem, fused=fused, packed=packed, main_grad=F32, delay_wgrad_compute=delayed)
    fill(model, 7)
    fired = []
    for weight in model.weights():
        weight.overwrite_main_grad, weight.grad_added_to_main_grad = overwrite, False
        weight.register_post_accumulate_grad_hook(fired.append)
    model.step()
    model.backward_dw()
    earlier = 0 if overwrite else 7
    assert_main_grads(model, {name: dw + earlier for name, dw in exact_gradients(problem).items()})
    assert len(fired) == len(model.weights())


def test_hooks_see_the_flag_a_placeholder_and_the_finished_buffer(device, fused, packed):
    model = Model(exact_mlp(device), fused=fused, packed=packed, main_grad=F32)
    seen, placeholders = {}, []

    def hook(weight):
        assert weight.grad_added_to_main_grad
        assert (weight.grad.shape, weight.grad.dtype) == (weight.shape, weight.dtype)
        seen[weight] = weight.main_grad.clone()
        placeholders.append(weight.grad)  # held, so that no copy could reuse its address
        weight.grad = None

    for weight in model.weights():
        weight.grad_added_to_main_grad = False
        weight.register_post_accumulate_grad_hook(hook)
    model.step()
    model.step()
    assert all(torch.equal(seen[weight], weight.main_grad) for weight in model.weights())
    assert len({placeholder.data_ptr() for placeholder in placeholders}) == 2  # one for each shape


def test_a_zeroed_placeholder_takes_the_gradient_of_another_use(device, fused):
    model = Model(exact_mlp(device), fused=fused, main_grad=F32)
    for weight in model.weights():
        weight.grad_added_to_main_grad, weight.zero_out_wgrad = False, True
    tied, *others = model.weights()
    model.step()
    tied.sum().backward()
    assert (tied.grad == 1).all()
    assert not any(weight.grad.any() for weight in others)


def test_fsdp_hands_the_buffer_over_in_backward(device, fused, packed):
    problem = exact_mlp(device)
    model, fetched = Model(problem, fused=fused, packed=packed, main_grad=F32), []
    for weight in model.weights():
        buffer = weight.main_grad
        del weight.main_grad
        weight.__fsdp_param__ = True
        weight.get_main_grad = lambda buffer=buffer: fetched.append(buffer) or buffer
    y = model.output()
    assert not fetched
    y.backward(problem.dy)
    assert_main_grads(model, exact_gradients(problem))


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
def test_flat_slices_of_one_bucket(device, packed, offset):
    problem = exact_mlp(device)
    model = Model(problem, packed=packed, main_grad=F32)
    sizes = [weight.numel() for weight in model.weights()]
    bucket = torch.ones(offset + sum(sizes) + 8, device=device)
    before, *slices, after = bucket.split([offset, *sizes, 8])
    for weight, flat in zip(model.weights(), slices, strict=True):
        weight.main_grad = flat
    model.step()
    expected = torch.cat([dw.flatten() + 1 for dw in exact_gradients(problem).values()])
    assert torch.equal(torch.cat(slices).cpu().double(), expected)
    assert (torch.cat([before, after]) == 1).all()


def test_float32_parameters_under_autocast(device, dtype, fused, packed):
    problem = exact_mlp(device, dtype)
    wide = problem.in_float32()
    model = Model(wide, fused=fused, packed=packed, main_grad=F32)
    with torch.autocast(device.type, dtype):
        y = model.output()
    y.backward(problem.dy)
    assert y.dtype == dtype
    assert {gradient.dtype for gradient in model.other_gradients().values()} == {F32}
    assert_main_grads(model, exact_gradients(problem))


def test_nothing_is_asked_of_frozen_weights_or_without_grad(device, fused):
    problem = exact_mlp(device)
    model = Model(problem, fused=fused, main_grad=F32)
    for weight in model.weights():
        del weight.main_grad
    with torch.no_grad():
        y = model.output()
    assert_equals_reference(problem, {"y": y})
    for weight in model.weights():
        weight.requires_grad_(False)
    assert_equals_reference(problem, {"y": model.step(), **model.other_gradients()})


def test_one_layer_frozen_and_one_in_autograd(device):
    problem = exact_mlp(device)
    exact = exact_gradients(problem)
    for name, index in (("w1", 0), ("w2", 1)):
        for frozen in (False, True):
            model = Model(problem, packed=True, main_grad=F32)
            managed, other = model.weights()[index], model.weights()[1 - index]
            model.linears[1 - index].accumulate_into_main_grad = False
            other.requires_grad_(not frozen)
            model.step()
            assert torch.equal(managed.main_grad.cpu().double(), exact[name])
            assert not other.main_grad.any()
            assert (other.grad is None) == frozen


BAD_BUFFERS = [
    (lambda good: None, ValueError, "weight1.main_grad: expected a tensor"),
    (lambda good: good.double(), TypeError, "expected float32, bfloat16 or float16, got torch.f"),
    (lambda good: good.T.contiguous(), ValueError, "expected shape [80, 72] or a flat form of it"),
    (lambda good: good.flatten()[1:], ValueError, "got [5759]"),
    (lambda good: good.to("meta"), ValueError, "weight1.main_grad: expected device"),
    (lambda good: good.bfloat16(), TypeError, "weight1.main_grad: expected torch.float32"),
]


@pytest.mark.parametrize(("spoil", "error", "message"), BAD_BUFFERS)
def test_a_bad_buffer_is_named_in_forward(device, fused, spoil, error, message):
    model = Model(exact_mlp(device), fused=fused, main_grad=F32)
    model.output()
    weight = model.mlp[0].weight1
    weight.main_grad = spoil(weight.main_grad)
    with pytest.raises(error, match=re.escape(message)):
        model.output()


@pytest.mark.parametrize("spoil", [lambda op: None, lambda op: op.weight0.main_grad])
def test_a_buffer_lost_before_backward_touches_no_gradient(device, spoil):
    model = Model(exact_mlp(device), main_grad=F32)
    y = model.output()
    model.mlp[0].weight1.main_grad = spoil(model.mlp[0])
    with pytest.raises(ValueError, match="main_grad: expected a"):
        y.backward(model.problem.dy)
    assert not any(weight.main_grad.any() for weight in model.weights(model.mlp[2]))
    assert all(tensor.grad is None for tensor in (*model.inputs.values(), *model.parameters()))


@pytest.mark.large
@buffer_types
def test_repeats_give_the_same_bits(device, buffer_type):
    problem = mlp_problem(device, torch.bfloat16, [3, 384, 0, 70, 640, 129], 328, 264)
    model, first = Model(problem, main_grad=buffer_type), None
    for _ in range(200 if device.type == "cuda" else 3):
        fill(model, 0.3)
        model.step()
        first = first or model.weight_gradients("main_grad")
        assert_same_bits(model.weight_gradients("main_grad"), first)


@pytest.mark.parametrize("delayed", [False, True], ids=["at once", "delayed"])
def test_a_graph_adds_on_every_replay(gpu, fused, packed, delayed):
    problem = exact_mlp(gpu, counts=[256] * 4)
    model = Model(problem, fused=fused, packed=packed, main_grad=F32, delay_wgrad_compute=delayed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model.step()
        model.backward_dw()
    totals = {"w1": 0, "w2": 0}
    for counts in ([256] * 4, [0, 1024, 0, 0], [1, 0, 127, 300], [0] * 4):
        model.counts.copy_(torch.tensor(counts))
        graph.replay()
        for name, dw in exact_gradients(problem.with_counts(counts)).items():
            totals[name] = totals[name] + dw
        assert_main_grads(model, totals)
