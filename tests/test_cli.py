import json
import subprocess
import sys

import pytest
import torch

import moefuse
from moefuse import cli
from moefuse.bench import workload
from moefuse.bench.kernels import Share, Span, shares

QUICK = ["--trials", "1", "--steps", "1"]


def run_json(capsys, *arguments):
    assert cli.main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_info_names_kernels_or_the_reason_for_none(capsys, device, portable):
    devices = run_json(capsys, "info")["devices"]
    name, kernels = "cpu", "blas"
    if device.type == "cuda":
        is_hopper = torch.cuda.get_device_capability() == (9, 0)
        name, kernels = "cuda:0", "sm90" if is_hopper and not portable else "sm80"
    assert devices[name]["kernels"] == kernels
    assert len(devices) > 1
    assert all(report["reason"] for report in devices.values())


def test_the_module_runs_as_a_program():
    output = subprocess.check_output([sys.executable, "-m", "moefuse", "info"], text=True)
    assert output.startswith(f"moefuse {moefuse.__version__}")


def test_bench_reports_consistent_figures(capsys, device):
    peer = "loop" if device.type == "cpu" else "eager"
    options = ["--device", device.type, "--peers", peer, "--counts", "ragged", "skewed"]
    results = run_json(capsys, "bench", "4x1024x64x128", *options, *QUICK)["results"]
    assert [result["counts"] for result in results] == ["ragged", "skewed"]
    for result in results:
        ours, theirs = result["timings"]["moefuse"], result["timings"][peer]
        assert 0 < result["error"] < 1e-2
        assert ours["tflops"] * ours["milliseconds"] * 1e9 == pytest.approx(18 * 4096 * 64 * 128)
        assert theirs["speedup"] == pytest.approx(theirs["milliseconds"] / ours["milliseconds"])
        assert ours["kept_mib"] == (None if device.type == "cpu" else 2)
        assert ours["peak_mib"] is None if device.type == "cpu" else ours["peak_mib"] > 2


def test_bench_compares_fused_with_unfused(capsys, device):
    options = ["--device", device.type, "--fusion", "--rows", "16", "40", "--counts", "ragged"]
    results = run_json(capsys, "bench", "4x8x64x128", *options, *QUICK)["results"]
    assert [result["shape"]["mean_rows"] for result in results] == [16, 40]
    for result in results:
        assert 0 < result["error"] < 1e-2
        assert len({(timing["path"], timing["weights"]) for timing in result["timings"]}) == 6
        for timing in result["timings"]:
            assert timing["step_ms"] == pytest.approx(timing["forward_ms"] + timing["backward_ms"])
            assert (timing["host_us"] is None) == (device.type == "cpu")
        assert min(result["bandwidths"].values()) > 0


def test_bench_takes_a_recipe(capsys, device):
    options = ["--device", device.type, "--recipe", "fp8", "--counts", "ragged", *QUICK]
    (result,) = run_json(capsys, "bench", "4x200x128x128", *options, "--peers", "no-recipe")[
        "results"
    ]
    assert 0.03 < result["error"] < 0.09
    assert list(result["timings"]) == ["moefuse", "no-recipe"]
    (result,) = run_json(capsys, "bench", "4x200x128x128", *options, "--fusion")["results"]
    assert 0.03 < result["error"] < 0.09


def test_bench_times_the_quantizers(capsys, device):
    options = ["--device", device.type, "--quantizers", "--counts", "ragged", *QUICK]
    (result,) = run_json(capsys, "bench", "4x200x128x128", *options)["results"]
    assert len(result["bandwidths"]) == 7
    assert min(result["bandwidths"].values()) > 0


def test_bench_prints_a_table_apart_from_its_progress(capsys):
    assert cli.main(["bench", "2x8x8x8", "--device", "cpu", *QUICK]) == 0
    table, progress = capsys.readouterr()
    assert table.count("ms/step") == 2
    assert "trial 1 of 1" in progress


@pytest.mark.parametrize("factor", [0.0, 1.03, torch.nan])
def test_bench_times_no_wrong_result(capsys, monkeypatch, factor):
    right = moefuse.grouped_mlp

    def one_wrong_expert(x, w1, w2, *rest, **keywords):
        return right(x, w1, torch.cat([w2[:-1], w2[-1:] * factor]), *rest, **keywords)

    monkeypatch.setattr(moefuse, "grouped_mlp", one_wrong_expert)
    assert cli.main(["bench", "16x8x32x32", "--device", "cpu", *QUICK]) == 1
    table, messages = capsys.readouterr()
    assert not table
    assert "wrong result" in messages


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["qwen"], "shape: expected one of qwen3.5-ep32"),
        (["0x8x8x8"], "EXPERTSxROWSxHxF"),
        (["2x8x12x8"], "H to be a multiple of 8"),
        (["5000x1x8x8"], "expected 1 to 4096 experts"),
        (["4096x8x1048576x1048576"], "needs at least"),
        (["8x8x2x8x8", "--ranks", "3"], "--ranks: expected divisors of 8, got 3"),
        (["--routed", "8x8x8x8"], "TOKENSxEXPERTSxKxHxF"),
        (["--routed", "8x2x3x8x8"], "expected K of at most 2"),
        (["--routed", "--counts", "even"], "--counts: expected only for sorted rows"),
        (["--tokens", "5"], "--tokens: expected only with --routed"),
        (["--model", "1", "8x2x1x12x8"], "H to be a multiple of 8"),
        (["--chart", "no/such/folder.svg"], "--chart: expected an .svg"),
        (["--peers", "compiled"], "--peers: expected some of ['loop', 'no-recipe']"),
    ],
)
def test_bench_names_bad_input(capsys, arguments, message):
    assert cli.main(["bench", *arguments, "--device", "cpu"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("distribution", workload.DISTRIBUTIONS)
@pytest.mark.parametrize("shape", workload.SHAPES.values(), ids=workload.SHAPES)
def test_counts_keep_their_total(shape, distribution):
    counts = workload.make_counts(shape, distribution)
    assert (len(counts), sum(counts)) == (shape.experts, shape.rows)
    assert (len(set(counts)) == 1) == (distribution == "even")


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_bench_takes_the_microscaling_recipes(capsys, recipe):
    options = [
        "bench",
        "2x64x64x32",
        "--device",
        "cpu",
        "--counts",
        "even",
        "--recipe",
        recipe,
        *QUICK,
    ]
    (step,) = run_json(capsys, *options)["results"]
    assert 0.02 < step["error"] < (0.09 if recipe == "mxfp8" else 0.4)
    (quantizers,) = run_json(capsys, *options, "--quantizers")["results"]
    assert sum(recipe in name for name in quantizers["bandwidths"]) >= 6


@pytest.mark.large
def test_bench_times_each_portable_kernel(capsys, gpu):
    before = moefuse.describe_device(gpu)
    output = run_json(
        capsys, "bench", "small", "--recipe", "fp8", "--portable", "--kernels", *QUICK
    )
    kernels = output["results"][0]["kernels"]
    gemms = {name: own["launches"] for name, own in kernels.items() if own["tflops"]}
    assert output["kernels"] == "sm80"
    assert gemms == dict.fromkeys(["FC1", "FC2", "dh", "dw2", "dx", "dw1"], 1)
    assert kernels["broadcast_kernel"]["milliseconds"] > 0
    assert moefuse.describe_device(gpu) == before


def test_a_kernel_that_starts_early_counts_from_the_previous_end():
    spans = [
        Span("plan_kernel", 0, 1000),
        Span("gemm_kernel", 500, 3000),
        Span("gemm_kernel", 5000, 9000),
    ]
    assert shares(spans, 1, {"FC1": 8e9, "FC2": 4e9}) == {
        "plan_kernel": Share(1, 1, None),
        "FC1": Share(1, 2, 4),
        "FC2": Share(1, 4, 1),
    }
