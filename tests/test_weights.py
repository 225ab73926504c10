"""Discrete and split weights, wherever they lie."""

import gc
import sys
import tracemalloc
from contextlib import nullcontext

import pytest
import torch

import moefuse
from judge import assert_equals_reference
from problems import exact_mlp, results_of


def forward(problem, **tensors):
    arguments = {**problem.tensors, **tensors}
    return moefuse.grouped_mlp(**arguments, counts=problem.counts, activation=problem.activation)


def leaves(packed):
    return [matrix.clone().requires_grad_() for matrix in packed]


@pytest.mark.parametrize("transposed", [False, True])
def test_nothing_is_stacked_or_copied(device, transposed):
    problem = exact_mlp(device, transposed=transposed)
    gate, up = map(leaves, problem.tensors["w1"].chunk(2, dim=1))
    w2 = torch.nn.ParameterList(leaves(problem.tensors["w2"]))
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        forward(problem, w1=moefuse.GateUp(gate, tuple(up)), w2=w2).backward(problem.dy)
    assert not {"aten::cat", "aten::clone", "aten::copy_"} & {e.name for e in profile.events()}
    gate, up, w2 = (torch.stack([matrix.grad for matrix in group]) for group in (gate, up, w2))
    assert_equals_reference(problem, {"w1": torch.cat([gate, up], dim=1), "w2": w2})


@pytest.mark.parametrize("odd", [0, 2])
@pytest.mark.parametrize(
    "restride",
    [
        lambda w: w.mT.contiguous().mT,
        lambda w: torch.nn.functional.pad(w, (0, 8))[..., :-8],
        lambda w: torch.cat([w.new_zeros(1), w.flatten()])[1:].view_as(w),
    ],
    ids=["transposed", "padded", "misaligned"],
)
def test_one_matrix_or_half_that_lies_differently(device, restride, odd):
    problem = exact_mlp(device)
    wanted = {name: problem.tensors[name].requires_grad_() for name in ("x", "w1", "w2")}
    w2, halves = list(wanted["w2"]), [half.contiguous() for half in wanted["w1"].chunk(2, dim=1)]
    w2[odd], halves[odd // 2] = restride(w2[odd]), restride(halves[odd // 2])
    y = forward(problem, w1=moefuse.GateUp(*halves), w2=w2)
    assert_equals_reference(problem, results_of(y, wanted, problem.dy))


def test_a_packed_gate_with_a_discrete_up_of_which_some_is_frozen(device):
    problem = exact_mlp(device)
    gate, up = (half.contiguous() for half in problem.tensors["w1"].chunk(2, dim=1))
    up = leaves(up)
    up[0].requires_grad_(False)
    forward(problem, w1=moefuse.GateUp(gate, up)).backward(problem.dy)
    assert up[0].grad is None
    assert torch.equal(up[2].grad, problem.run()["w1"][2, 40:])


def test_experts_may_share_a_weight(device):
    problem = exact_mlp(device)
    shared = problem.tensors["w2"][0].clone().requires_grad_()
    y = forward(problem, w2=[shared] * 3)
    expected = problem.replace(w2=shared.detach().repeat(3, 1, 1)).run()
    assert torch.equal(y, expected["y"])
    assert torch.equal(torch.autograd.grad(y, shared, problem.dy)[0], expected["w2"].sum(0))


def test_a_list_changed_after_forward_does_not_reach_backward(device):
    problem = exact_mlp(device)
    x, w2 = problem.tensors["x"].requires_grad_(), list(problem.tensors["w2"])
    y = forward(problem, w2=w2)
    w2.reverse()
    assert_equals_reference(problem, results_of(y, {"x": x}, problem.dy))


@pytest.mark.large
def test_matrices_many_gibibytes_apart(gpu):
    """Their distances then need both outer coordinates of the tensor map."""
    problem = exact_mlp(gpu)
    arena, gib = torch.empty(9 * 2**29, device=gpu, dtype=torch.bfloat16), 2**29

    def place(packed, starts):
        spots = [arena[start : start + packed[0].numel()].view_as(packed[0]) for start in starts]
        return [spot.copy_(matrix) for spot, matrix in zip(spots, packed, strict=True)]

    w1 = place(problem.tensors["w1"], [4 * gib - 8, 8 * gib + 8, 0])
    w2 = place(problem.tensors["w2"], [5 * gib, gib, 7 * gib + 24])
    x = problem.tensors["x"].requires_grad_()
    assert_equals_reference(
        problem, results_of(forward(problem, w1=w1, w2=w2), {"x": x}, problem.dy)
    )


@pytest.mark.parametrize("refused", [False, True])
def test_packing_a_struct_holds_on_to_nothing(refused):
    class Own(torch.Tensor):
        """Nobody else holds this type."""

    matrices = [torch.ones(8, width).as_subclass(Own) for width in (8, 16 if refused else 8)]
    held = matrices, *matrices, Own
    before = [sys.getrefcount(item) for item in held]
    tracemalloc.start()
    for _ in range(1000):
        with pytest.raises(BufferError) if refused else nullcontext():
            moefuse._library.pack(matrices[0], None, matrices, bytes(1024))
    gc.collect()
    leaked, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert leaked < 100 * 1024
    assert [sys.getrefcount(item) for item in held] == before


def test_a_list_that_passed_before_is_checked_again(device):
    problem = exact_mlp(device, hidden=40)
    w2 = leaves(problem.tensors["w2"])
    forward(problem, w2=w2)
    w2[1].data = w2[1].data.T  # square, so that only its strides change
    assert_equals_reference(problem.replace(w2=torch.stack(w2)), {"y": forward(problem, w2=w2)})
    w2[1].data = w2[1].data.T.view(torch.float16)
    with pytest.raises(TypeError, match=r"w2\[1\]: expected torch.bfloat16"):
        forward(problem, w2=w2)
