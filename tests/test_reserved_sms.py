"""moefuse.reserve_sms."""

import json

import pytest
import torch

import moefuse
from judge import assert_same_bits
from problems import mlp_problem
from routed_problems import routed_problem


@pytest.mark.parametrize("recipe", [None, moefuse.FP8Block(), moefuse.MXFP8()], ids=repr)
@pytest.mark.parametrize("count", [1, 20, 1024])
def test_results_keep_their_bits(device, recipe, count):
    grouped = mlp_problem(device, torch.bfloat16, [700, 0, 129, 300])
    spare_rows = grouped.with_counts([300, 0, 129, 44])
    routed = [routed_problem(device, torch.bfloat16, tokens) for tokens in (20, 400)]
    for problem in (grouped, spare_rows, *routed):
        expected = problem.under(recipe).run()
        with moefuse.reserve_sms(count):
            assert_same_bits(problem.under(recipe).run(), expected)


def blocks_of_gemms(problem, path):
    with torch.profiler.profile(acc_events=True) as profiler:
        problem.run()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(path))
    events = json.loads(path.read_text())["traceEvents"]
    return [e["args"]["grid"][0] for e in events if "gemm_kernel" in e.get("name", "")]


@pytest.mark.large
def test_the_gemms_of_both_passes_leave_them_free(gpu, tmp_path):
    if moefuse.describe_device(gpu).kernels != "sm90":
        pytest.skip("only Hopper's kernels are persistent")
    problem, trace = mlp_problem(gpu, torch.bfloat16, [100, 0, 156]), tmp_path / "trace.json"
    (blocks,) = set(blocks_of_gemms(problem, trace))
    assert blocks <= torch.cuda.get_device_properties(gpu).multi_processor_count
    with moefuse.reserve_sms(15):
        with moefuse.reserve_sms(1024):
            assert blocks_of_gemms(problem, trace) == [2] * 6
        assert blocks_of_gemms(problem, trace) == [blocks - 16] * 6
    assert blocks_of_gemms(problem, trace) == [blocks] * 6
    with moefuse.reserve_sms(blocks - 4):
        few_rows = mlp_problem(gpu, torch.bfloat16, [2] * 20)
        assert blocks_of_gemms(few_rows, trace) == [4] * 6


@pytest.mark.large
def test_another_streams_kernel_need_not_wait_for_a_gemm(gpu):
    if moefuse.describe_device(gpu).kernels != "sm90":
        pytest.skip("only Hopper's kernels are persistent")
    x, w = (
        torch.ones(*s, device=gpu, dtype=torch.bfloat16) for s in ((2**17, 8192), (1, 8192, 8192))
    )
    matrix, side = torch.ones(256, 256, device=gpu, dtype=torch.bfloat16), torch.cuda.Stream()
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for _ in range(2):  # the first round loads the kernels, and allocates
        torch.cuda.synchronize()
        with moefuse.reserve_sms(8):
            moefuse.grouped_linear(x, w, [len(x)])  # some 25 ms
        ends[0].record()
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000)
            moefuse.grouped_linear(matrix, matrix[None], [256])  # which needs whole SMs
            ends[1].record()
    torch.cuda.synchronize()
    assert ends[1].elapsed_time(ends[0]) > 0


@pytest.mark.parametrize(
    ("count", "error", "message"),
    [
        (-1, ValueError, "count: expected 0 to 1024 SMs, got -1"),
        (2**32, ValueError, "count: expected 0 to 1024 SMs, got 4294967296"),
        (0.1, TypeError, "count: expected an int, got 0.1"),
    ],
)
def test_a_bad_count_is_named(count, error, message):
    with pytest.raises(error, match=message):
        moefuse.reserve_sms(count)
