"""What is kept for backward, what is skipped, and life among PyTorch's other machinery."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from judge import assert_same_bits
from problems import linear_problem, mlp_problem, results_of

COUNTS = [70, 0, 130]


@pytest.fixture(params=[linear_problem, mlp_problem])
def problem(request, device, route):
    return request.param(device, torch.bfloat16, COUNTS, 72, 136, spare=4).by(route)


def leaves_of(problem):
    return {name: tensor.detach().requires_grad_() for name, tensor in problem.tensors.items()}


def allocations(function):
    """The shapes of the tensors that `function` allocates."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(
        activities=activities, record_shapes=True, acc_events=True
    ) as profile:
        function()
    return [
        tuple(event.concrete_inputs[0]) for event in profile.events() if event.name == "aten::empty"
    ]


def test_each_gradient_alone_has_the_same_bits(problem):
    expected = problem.run()
    for name in problem.tensors:
        assert_same_bits(problem.run(wanted=[name]), expected)


def test_no_grad_gives_the_same_output(problem):
    expected = problem.run()["y"]
    for mode in (torch.no_grad, torch.inference_mode):
        leaves = leaves_of(problem)
        with mode():
            assert torch.equal(problem.forward(**leaves), expected)


def test_only_the_fc1_output_is_kept_beyond_the_inputs(device):
    problem = mlp_problem(device, torch.bfloat16, COUNTS, 72, 136)
    leaves, counts, kept = leaves_of(problem), torch.tensor(COUNTS, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        problem.forward(counts, **leaves)
    inputs = {tensor.data_ptr() for tensor in (counts, *leaves.values())}
    assert [(t.shape, t.dtype) for t in kept if t.data_ptr() not in inputs] == [
        ((200, 272), torch.bfloat16)
    ]


def test_nothing_is_allocated_for_what_nobody_asked(device):
    problem = mlp_problem(device, torch.bfloat16, COUNTS, 72, 136)
    z, dw1, dw2 = (200, 272), (3, 272, 72), (3, 72, 136)
    assert {z, dw1, dw2} <= set(allocations(problem.run))
    assert not {dw1, dw2} & set(allocations(lambda: problem.run(wanted=["x", "probs"])))
    assert z not in allocations(lambda: problem.run(wanted=["b2"]))
    leaves = leaves_of(problem)
    assert z not in allocations(torch.no_grad()(lambda: problem.forward(**leaves)))


def test_probs_as_bias_scale_get_both_gradients(device):
    problem = mlp_problem(device, torch.bfloat16, COUNTS)
    probs = problem.tensors["probs"]
    separate = problem.replace(bias_scale=probs).run()
    problem.forward(bias_scale=probs.requires_grad_()).backward(problem.dy)
    assert torch.equal(probs.grad, separate["probs"] + separate["bias_scale"])


def test_backward_twice_over_a_retained_graph(problem):
    leaves = leaves_of(problem)
    y = problem.forward(**leaves)
    torch.autograd.grad(y, list(leaves.values()), problem.dy, retain_graph=True)
    assert_same_bits(results_of(y, leaves, problem.dy), problem.run())


def test_second_derivatives_are_refused(problem):
    leaves = leaves_of(problem)
    (dx,) = torch.autograd.grad(
        problem.forward(**leaves), leaves["x"], problem.dy, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="second derivatives"):
        dx.sum().backward()


@pytest.mark.parametrize("route", ["packed", "ops discrete", "ops unfused"])
def test_forward_mode_derivatives_are_refused(problem):
    for name, tensor in problem.tensors.items():
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jvp(lambda t, name=name: problem.forward(**{name: t}), (tensor,), (tensor,))
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
            problem.forward(**{name: forward_ad.make_dual(tensor, tensor)})


def test_counts_changed_before_backward_are_noticed(problem, device):
    counts = torch.tensor(COUNTS, device=device)
    y = problem.forward(counts, **leaves_of(problem))
    counts.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(problem.dy)


def test_activation_checkpointing(problem):
    leaves = leaves_of(problem)
    y = checkpoint(problem.forward, use_reentrant=False, **leaves)
    assert_same_bits(results_of(y, leaves, problem.dy), problem.run())
