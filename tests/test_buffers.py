"""The caller's own buffers for an output and an input gradient."""

import re

import pytest
import torch

from judge import assert_equals_reference
from models import Model
from problems import exact_mlp


def buffers_for(model, output, grad_input):
    return {model.mlp[2]: {"output": output}, model.mlp[0]: {"grad_input": grad_input}}


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
@pytest.mark.parametrize(("counts", "spare"), [([70, 0, 130], 8), ([0, 0], 0)])
def test_results_land_in_them(device, fused, counts, spare, offset):
    problem = exact_mlp(device, counts=counts, spare=spare)
    model, like = Model(problem, fused=fused), problem.dy
    output, grad_input = (
        like.new_empty(offset + like.numel())[offset:].view_as(like) for _ in "ab"
    )
    y = model.step(op_kwargs=buffers_for(model, output, grad_input))
    assert y.data_ptr() == output.data_ptr()
    assert not output.requires_grad
    assert_equals_reference(problem, {"y": output, "x": grad_input, **model.weight_gradients()})


def test_the_previous_layer_gets_the_buffer_itself(device, fused):
    model, seen = Model(exact_mlp(device), fused=fused), []
    x = model.inputs["x"] = model.inputs["x"] * 1
    x.register_hook(lambda gradient: seen.append(gradient.data_ptr()))
    grad_input = torch.empty_like(x)
    model.step(op_kwargs=buffers_for(model, None, grad_input))
    assert seen == [grad_input.data_ptr()]


@pytest.mark.parametrize("leading", [(200,), (2, 100)], ids=str)
def test_reuse_does_not_spoil_an_accumulated_grad(device, fused, leading):
    problem = exact_mlp(device)
    model, dy = Model(problem, fused=fused), problem.dy.view(*leading, -1)
    x = model.inputs["x"] = problem.tensors["x"].view_as(dy).clone().requires_grad_()
    buffers = buffers_for(model, torch.empty_like(dy), torch.empty_like(dy))
    for factor in (1, -2):
        model.output(op_kwargs=buffers).backward(factor * dy)
    assert_equals_reference(problem, {"x": -x.grad.view(200, -1)})


def test_an_output_overwritten_while_autograd_needs_it_is_noticed(device):
    model = Model(exact_mlp(device))
    buffers = buffers_for(model, torch.empty_like(model.problem.dy), None)
    loss = model.output(op_kwargs=buffers).square().sum()
    model.output(op_kwargs=buffers)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inner_buffers_and_indices_as_keys(device):
    problem = exact_mlp(device)
    model = Model(problem)
    z, output = problem.dy.new_empty(200, 80), torch.empty_like(problem.dy)
    op_kwargs = {0: {"output": z}, -1: {"output": output}}
    assert "op 0 is given output" in str(model.mlp.fusion_report(op_kwargs=op_kwargs))
    model.step(op_kwargs=op_kwargs)
    assert torch.equal(z, model.mlp[0](model.inputs["x"], model.counts))
    assert_equals_reference(problem, {"y": output, **model.other_gradients()})


def test_on_the_meta_device(fused):
    model = Model(exact_mlp("cpu"), fused=fused).to("meta")
    model.inputs = {
        name: t.detach().to("meta").requires_grad_() for name, t in model.inputs.items()
    }
    x = model.inputs["x"]
    y = model.output(op_kwargs=buffers_for(model, torch.empty_like(x), torch.empty_like(x)))
    y.sum().backward()
    assert y.shape == x.grad.shape == x.shape


def test_compiled_code_fills_them_eagerly(device):
    problem = exact_mlp(device)
    model, (output, grad_input) = Model(problem), problem.dy.new_empty(2, *problem.dy.shape)
    model.compile(backend="aot_eager")
    model.step(op_kwargs=buffers_for(model, output, grad_input))
    assert_equals_reference(problem, {"y": output, "x": grad_input})


@pytest.mark.parametrize("name", ["output", "grad_input"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x[1:].clone(), "shape [200, 72], got [199, 72]"),
        (lambda x: x.float(), "torch.bfloat16, got torch.float32"),
        (lambda x: x.to("meta"), "device"),
        (lambda x: x.T.contiguous().T, "a contiguous tensor"),
        (lambda x: x.clone().requires_grad_(), "a tensor that does not require grad"),
        (lambda x: x, "memory of its own"),
    ],
)
def test_bad_buffers(device, fused, name, make, message):
    model = Model(exact_mlp(device), fused=fused)
    buffer = make(model.inputs["x"].detach())
    if not fused and (name, message) == ("output", "memory of its own"):
        op_kwargs = {model.mlp[0]: {"grad_input": buffer}}  # FC2 alone does not read x
        name = "grad_input"
    else:
        op_kwargs = {model.mlp[2 if name == "output" else 0]: {name: buffer}}
    with pytest.raises(ValueError, match=re.escape(f"{name}: expected {message}")):
        model.output(op_kwargs=op_kwargs)


def test_the_gradient_may_not_overwrite_the_one_that_it_comes_from(device):
    problem = exact_mlp(device)
    model, dy = Model(problem), problem.dy.clone()
    y = model.output(op_kwargs=buffers_for(model, None, dy))
    with pytest.raises(ValueError, match="grad_input: expected memory of its own"):
        y.backward(dy)
    assert torch.equal(dy, problem.dy)


def test_bad_keywords(device):
    model = Model(exact_mlp(device))
    for op_kwargs, message in (
        ({0: {"out": None}}, "expected output, grad_input or quantized_weight, got 'out'"),
        ({1: {"output": None}}, "expected a GroupedLinear that is in this Sequential"),
        ({torch.nn.ReLU(): {"output": None}}, "got ReLU"),
    ):
        with pytest.raises(ValueError, match=f"op_kwargs: .*{message}"):
            model.output(op_kwargs=op_kwargs)
