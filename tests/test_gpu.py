"""Graphs, streams, threads, memory and sizes that only a GPU has."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moefuse
from judge import assert_same_bits
from problems import Problem, linear_problem, mlp_problem


def test_a_graph_follows_changed_counts(gpu, route):
    """Capture also fails on any host synchronisation."""
    layers = [
        make(gpu, torch.bfloat16, [256] * 4).by(route) for make in (mlp_problem, linear_problem)
    ]
    counts = torch.tensor([256] * 4, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = [layer.run(counts) for layer in layers]
    for changed in ([256] * 4, [0, 1024, 0, 0], [1, 0, 127, 300], [0] * 4):
        counts.copy_(torch.tensor(changed))
        graph.replay()
        for layer, results in zip(layers, captured, strict=True):
            assert_same_bits(results, layer.with_counts(changed).run())


def test_a_graph_keeps_counts_from_the_host(gpu):
    problem = mlp_problem(gpu, torch.bfloat16, [100, 0, 156])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = problem.run([100, 0, 156])
    problem.run([1, 2, 3])
    graph.replay()
    assert_same_bits(captured, problem.run())


def test_inputs_made_late_on_a_side_stream(gpu, route):
    problem = mlp_problem(gpu, torch.bfloat16, [100, 0, 156]).by(route)
    expected, counts = problem.run(), torch.tensor(problem.counts, device=gpu)
    x = torch.zeros_like(problem.tensors["x"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        results = problem.replace(x=x.copy_(problem.tensors["x"])).run(counts)
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


def test_calls_from_new_threads(device, route):
    problem = mlp_problem(device, torch.bfloat16, [100, 0, 156]).by(route)
    expected = problem.run()
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: problem.run(problem.counts), range(8)):
            assert_same_bits(results, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(gpu):
    expected = mlp_problem("cuda:0", torch.bfloat16, [100, 156]).run()
    results = mlp_problem("cuda:1", torch.bfloat16, [100, 156]).run()
    assert torch.cuda.current_device() == 0
    assert_same_bits({name: result.to("cuda:0") for name, result in results.items()}, expected)


@pytest.mark.large
def test_streams_that_compete_for_the_gpu(gpu, route):
    problem = mlp_problem(gpu, torch.bfloat16, [3000, 1, 0, 5000, 777], 1024, 512).by(route)
    expected, counts = problem.run(), torch.tensor(problem.counts, device=gpu)
    torch.cuda.synchronize()
    for _ in range(16):  # each holds an SM, which then has no room for one of our blocks
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
    runs = []
    for stream in [torch.cuda.Stream() for _ in range(3)] * 10:
        with torch.cuda.stream(stream):
            runs.append(problem.run(counts))
    torch.cuda.synchronize()
    for results in runs:
        assert_same_bits(results, expected)


@pytest.mark.large
@torch.autograd.set_multithreading_enabled(False)  # whose thread lets go of results a moment late
def test_memory_stays_flat_as_row_counts_change(gpu, route):
    problem = mlp_problem(gpu, torch.bfloat16, [1000, 1000]).by(route)
    problem.run()
    gc.collect()
    before = torch.cuda.memory_allocated()
    for rows in range(5, 1001, 5):
        problem.take_rows(slice(2 * rows), [rows, rows]).run()
    assert torch.cuda.memory_allocated() == before


@pytest.mark.large
@pytest.mark.parametrize(
    ("counts", "hidden", "width"),
    [([524288 + 5, 128], 128, 2048), *(([n] * 129 + [128], 4096, 2048) for n in (8, 20))],
    ids=["rows", "weights-narrow", "weights"],
)
@pytest.mark.parametrize(
    ("route", "recipe"),
    [
        *((route, None) for route in ("packed", "gate-up lists", "ops unfused", "ops main_grad")),
        ("packed", moefuse.FP8Block()),
        ("packed", moefuse.MXFP8()),
        ("ops main_grad", moefuse.NVFP4(stochastic_rounding=False)),
    ],
)
def test_offsets_past_32_bits(gpu, counts, hidden, width, route, recipe):
    def normal(*shape, scale=1.0):
        return torch.empty(shape, device=gpu, dtype=torch.bfloat16).normal_(0, scale)

    rows, experts = sum(counts), len(counts)
    w1 = normal(experts, 2 * width, hidden, scale=hidden**-0.5)
    w2 = normal(experts, hidden, width, scale=width**-0.5)
    tensors = {
        "x": normal(rows, hidden),
        "w1": w1,
        "w2": w2,
        "probs": normal(rows),
        "b1": normal(experts, 2 * width),
    }
    whole = Problem(tensors, counts, normal(rows, hidden), moefuse.SwiGLU(), route, recipe)
    last = whole.take_rows(slice(-128, None), [128]).replace(
        w1=w1[-1:], w2=w2[-1:], b1=tensors["b1"][-1:]
    )
    alone = last.run()
    assert_same_bits(
        {name: result[-len(alone[name]) :] for name, result in whole.run().items()}, alone
    )
    torch.cuda.empty_cache()


@pytest.mark.large
@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([20, -1], "counts[1]: expected 0 to 30 (the rows of x), got -1"),
        ([20, 11], "counts: expected a sum of at most 30 (the rows of x), got 31"),
    ],
)
def test_bad_counts_on_the_gpu_end_in_an_assertion(gpu, counts, message):
    program = f"""
import torch, moefuse
x = torch.ones(30, 8, device="cuda", dtype=torch.bfloat16)
moefuse.grouped_linear(x, x.new_ones(2, 8, 8), torch.tensor({counts}, device="cuda"))
torch.cuda.synchronize()
"""
    child = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert message in child.stdout
    assert "device-side assert" in child.stderr
