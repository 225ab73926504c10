import pytest
import torch

from judge import assert_same_bits
from problems import linear_problem, mlp_problem


@pytest.mark.large
def test_repeats_give_the_same_bits(device, route):
    counts = [3, 384, 0, 70, 640, 129]
    problem = mlp_problem(device, torch.bfloat16, counts, 328, 264, spare=9).by(route)
    first = problem.run()
    for _ in range(200 if device.type == "cuda" else 5):
        assert_same_bits(problem.run(), first)


@pytest.mark.parametrize("make", [linear_problem, mlp_problem])
def test_a_row_keeps_its_bits_in_any_batch(device, dtype, make):
    problem = make(device, dtype, [700, 300], 1032, 520)
    whole = problem.run()
    for rows, counts in (
        ([0], [1, 0]),
        ([999], [0, 1]),
        ([*range(699, 0, -1), *range(703, 990, 2)], [699, 144]),
        ([*range(7, 200), 701], [193, 1]),
    ):
        part = problem.take_rows(rows, counts).run()
        per_row = [name for name in ("y", "x", "probs", "bias_scale") if name in part]
        assert_same_bits({name: whole[name][rows] for name in per_row}, part)


@pytest.mark.parametrize("cpu_dtype", [torch.bfloat16, torch.float32])
def test_the_number_of_threads_changes_nothing(cpu_dtype):
    problem = mlp_problem("cpu", cpu_dtype, [500, 3, 400], 520, 264)
    expected, threads = problem.run(), torch.get_num_threads()
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            assert_same_bits(problem.run(), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("name", ["w1", "w2"])
def test_weights_changed_behind_autograd_are_used(device, name):
    problem = mlp_problem(device, torch.bfloat16, [40, 60])
    weight = problem.tensors[name]
    expected = problem.replace(**{name: weight * 2}).run()
    assert not torch.equal(problem.run()["y"], expected["y"])
    weight.data.mul_(2)
    assert weight._version == 0
    assert_same_bits(problem.run(), expected)
