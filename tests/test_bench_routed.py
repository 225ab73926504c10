"""moefuse bench on tokens."""

import dataclasses

import pytest
import torch

import moefuse
from moefuse import cli
from moefuse.bench import routed, routed_workload
from test_cli import QUICK, run_json

SHAPE = "200x4x2x64x32"


@pytest.mark.parametrize("activation", ["swiglu", "gpt-oss"])
def test_a_step_beside_transformers(capsys, monkeypatch, tmp_path, device, activation):
    shape = dataclasses.replace(routed_workload.parse_shape(SHAPE), activation=activation)
    monkeypatch.setitem(routed_workload.SHAPES, "small", shape)
    options = ["--device", device.type, "--peers", "transformers", "--chart", f"{tmp_path}/a.svg"]
    (result,) = run_json(capsys, "bench", "--routed", "small", *options, *QUICK)["results"]
    ours, theirs = result["timings"].values()
    assert 0 < result["error"] < 1e-2
    assert ours["tflops"] * ours["milliseconds"] * 1e9 == pytest.approx(18 * 400 * 64 * 32)
    assert f"{theirs['milliseconds']:.3g} ms" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("peer", "activation"),
    [
        *(("compiled", activation) for activation in routed_workload.ACTIVATIONS),
        ("transformers", "swiglu"),
        ("transformers", "gpt-oss"),
    ],
)
def test_the_peers_compute_the_same_layer(peer, activation):
    shape = dataclasses.replace(routed_workload.parse_shape(SHAPE), activation=activation)
    work = routed_workload.make_workload(shape, torch.device("cpu"), torch.float32, None)
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(routed.PEERS[peer](work).forward(), routed.fused(work).forward())


@pytest.mark.parametrize("recipe", ["fp8", "mxfp8"])
def test_decoding(capsys, device, recipe):
    options = ["--device", device.type, "--recipe", recipe, "--peers", "no-recipe", *QUICK]
    results = run_json(capsys, "bench", "--decode", SHAPE, *options)["results"]
    tokens = [result["shape"]["tokens"] for result in results]
    assert tokens == ([1, 64] if device.type == "cpu" else [1, 1, 64, 64])
    assert all(0.03 < result["error"] < 0.09 for result in results)


def test_a_whole_model(capsys, device):
    options = ["--model", "1", "--device", device.type, "--tokens", "32", *QUICK]
    (result,) = run_json(capsys, "bench", SHAPE, *options)["results"]
    for timing in result["timings"].values():
        assert timing["tokens_per_second"] * timing["milliseconds"] == pytest.approx(32e3)
        assert (timing["peak_gib"] is None) == (device.type == "cpu")


@pytest.mark.parametrize("mode", ["--routed", "--decode"])
def test_no_wrong_result_is_timed(capsys, monkeypatch, mode):
    right = moefuse.moe
    monkeypatch.setattr(moefuse, "moe", lambda **arguments: right(**arguments) * 1.03)
    assert cli.main(["bench", mode, SHAPE, "--device", "cpu", *QUICK]) == 1
    table, messages = capsys.readouterr()
    assert not table
    assert "wrong result" in messages


def test_one_rank_beside_moe_and_more_as_a_projection(capsys, device):
    options = ["--ranks", "1", "2", "16", "--device", device.type, *QUICK]
    real, *projected = run_json(capsys, "bench", "200x16x4x64x32", *options)["results"]
    assert list(real["timings"]) == ["moefuse", "capacity", "moe+copies", "moe"]
    assert all(0 < result["error"] < 1e-2 for result in (real, *projected))

    parcel_bytes = 4 * 2 * 64 + 128 + 4 * 4
    two, sixteen = projected  # a token names none of 8 experts in 1 of 26 cases
    assert two["megabytes_sent"] * 1e6 == pytest.approx(200 * 25 / 26 * parcel_bytes, rel=0.05)
    assert sixteen["megabytes_sent"] * 1e6 == pytest.approx(800 * 15 / 16 * parcel_bytes, rel=0.05)
    assert two["link_ms"] == pytest.approx(two["megabytes_sent"] / 450)
    assert sixteen["link_ms"] == pytest.approx(sixteen["megabytes_sent"] * 8 / 15 / 50)
