"""Input as users bring it gives the bits of clean input."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import moefuse
from judge import assert_same_bits
from problems import linear_problem, mlp_problem, results_of

COUNTS = [1, 0, 127, 129, 255]


@pytest.fixture(params=[linear_problem, mlp_problem])
def problem(request, device, route):
    return request.param(device, torch.bfloat16, COUNTS, 72, 40).by(route)


def inside_padding(tensor, before, after):
    """The same values, as a view into a NaN-filled tensor that is larger in every dimension."""
    padded = torch.nn.functional.pad(tensor, (before, after) * tensor.ndim, value=torch.nan)
    return padded[tuple(slice(before, before + size) for size in tensor.shape)]


def every_other(tensor):
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


def reversed_strides(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def experts_inside_rows(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1) if tensor.ndim == 3 else tensor


RESTRIDINGS = {
    "aligned slice": lambda tensor: inside_padding(tensor, 8, 16),
    "odd slice": lambda tensor: inside_padding(tensor, 3, 2),
    "every other": every_other,
    "misaligned": misaligned,
    "reversed": reversed_strides,
    "experts inside rows": experts_inside_rows,
}


@pytest.mark.parametrize("how", RESTRIDINGS)
def test_strides(problem, how):
    tensors = {**problem.tensors, "dy": problem.dy}
    strided = problem.replace(
        **{name: RESTRIDINGS[how](tensor) for name, tensor in tensors.items()}
    )
    assert_same_bits(strided.run(), problem.run())


def test_zero_strides(problem):
    tensors = {**problem.tensors, "dy": problem.dy}
    expanded = {name: tensor[:1].expand_as(tensor) for name, tensor in tensors.items()}
    dense = {name: tensor.contiguous() for name, tensor in expanded.items()}
    assert_same_bits(problem.replace(**expanded).run(), problem.replace(**dense).run())


def test_scales_that_are_negated_lazily(problem):
    scales = problem.tensors["bias_scale"]
    lazy = torch.complex(scales, -scales).conj().imag
    assert lazy.is_neg()
    assert_same_bits(problem.replace(bias_scale=lazy).run(), problem.run())


def test_a_tensor_subclass_gets_its_say(device):
    """As the result of an asynchronous collective does, to wait for it."""

    class Pending(torch.Tensor):
        def __new__(cls, value):
            wrapper = cls._make_wrapper_subclass(
                cls, value.shape, dtype=value.dtype, device=value.device
            )
            wrapper.value = value
            return wrapper

        @classmethod
        def __torch_dispatch__(cls, operator, types, arguments=(), keywords=None):
            return operator(*tree_map_only(cls, lambda pending: pending.value, arguments))

    problem = mlp_problem(device, torch.bfloat16, COUNTS, 72, 40)
    for name, tensor in problem.tensors.items():
        assert torch.equal(problem.forward(**{name: Pending(tensor)}), problem.forward())


def test_backward_of_a_sum(problem):
    x = problem.tensors["x"].requires_grad_()
    problem.forward().sum().backward()
    assert torch.equal(x.grad, problem.replace(dy=torch.ones_like(problem.dy)).run()["x"])


@pytest.mark.parametrize("transposed", [False, True])
def test_usable_strides_are_read_in_place(device, transposed):
    problem = mlp_problem(device, torch.bfloat16, COUNTS, 72, 40)
    views = {name: inside_padding(tensor, 8, 16) for name, tensor in problem.tensors.items()}
    if transposed:
        views.update(
            {name: inside_padding(views[name].mT.contiguous(), 8, 16).mT for name in ("w1", "w2")}
        )
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
    ) as profile:
        results = problem.replace(**views).run(counts=COUNTS)
    assert not {"aten::clone", "aten::copy_"} & {event.name for event in profile.events()}
    assert results["w1"].mT.is_contiguous() == transposed


@pytest.mark.parametrize("scale_shape", [(2, 256), (2, 256, 1), (512,), (512, 1)])
def test_leading_dimensions(problem, scale_shape):
    shapes = {"x": (2, 256, -1), "y": (2, 256, -1), "probs": scale_shape, "bias_scale": scale_shape}

    def reshaped(tensors):
        return {name: t.view(shapes.get(name, t.shape)) for name, t in tensors.items()}

    shaped = problem.replace(**reshaped(problem.tensors), dy=problem.dy.view(shapes["y"]))
    assert_same_bits(shaped.run(), reshaped(problem.run()))


def test_one_row_as_a_vector_and_no_rows_in_three_dimensions(device):
    problem = mlp_problem(device, torch.bfloat16, [0, 1]).replace(probs=None, bias_scale=None)
    x = problem.tensors["x"]
    assert torch.equal(problem.forward(x=x[0]), problem.forward()[0])
    assert problem.forward([0, 0], x=x.new_empty(2, 0, 256)).shape == (2, 0, 256)


def test_forms_of_counts(problem, device):
    expected = problem.run()
    tensor = torch.tensor(COUNTS, device=device)
    for counts in (
        COUNTS,
        tuple(COUNTS),
        np.array(COUNTS),
        tensor.int(),
        tensor.cpu(),
        every_other(tensor),
    ):
        assert_same_bits(problem.run(counts), expected)


def test_counts_in_pinned_memory(gpu):
    problem = mlp_problem(gpu, torch.bfloat16, COUNTS)
    assert_same_bits(problem.run(torch.tensor(COUNTS).pin_memory()), problem.run())


def test_counts_on_a_gpu_for_rows_on_the_cpu(gpu):
    problem = mlp_problem("cpu", torch.bfloat16, COUNTS, 72, 40)
    assert_same_bits(problem.run(torch.tensor(COUNTS, device=gpu)), problem.run())


@pytest.mark.parametrize("scale_type", [torch.bfloat16, torch.float16, torch.float64])
def test_types_of_scales(problem, scale_type):
    names = {"probs", "bias_scale"} & set(problem.tensors)
    typed = {name: problem.tensors[name].to(scale_type) for name in names}
    expected = problem.replace(**{name: scale.float() for name, scale in typed.items()}).run()
    expected.update({name: expected[name].to(scale_type) for name in names})
    assert_same_bits(problem.replace(**typed).run(), expected)


@pytest.mark.parametrize("make", [linear_problem, mlp_problem])
def test_autocast_over_float32_parameters(make, device, dtype, route):
    problem = make(device, dtype, COUNTS, 72, 40).by(route)
    leaves = {name: tensor.float().requires_grad_() for name, tensor in problem.tensors.items()}
    with torch.autocast(device.type, dtype):
        y = problem.forward(**leaves)
    expected = problem.run()
    expected.update({name: expected[name].float() for name in leaves})
    assert_same_bits(results_of(y, leaves, problem.dy), expected)


def test_meta_tensors_give_shapes():
    x, w1, w2 = (
        torch.empty(shape, device="meta") for shape in ((3, 5, 16), (2, 16, 16), (2, 16, 8))
    )
    y = moefuse.grouped_mlp(x, w1, w2, [7, 8])
    assert (y.shape, y.device.type) == ((3, 5, 16), "meta")
