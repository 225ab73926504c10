import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def train_lm(*arguments, ranks=None):
    torchrun = (
        f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
    )
    command = [
        sys.executable,
        *(torchrun.split() if ranks else []),
        ROOT / "examples" / "train_lm.py",
    ]
    return subprocess.run(
        [*command, *arguments],
        capture_output=True,
        text=True,
        check=False,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
    )


def columns_of(child):
    assert child.returncode == 0, child.stderr
    return list(
        zip(*(map(float, row.split()) for row in child.stdout.splitlines()[2:]), strict=True)
    )


def test_the_loss_falls_and_follows_plain_pytorch(device):
    child = train_lm(ROOT / "LICENSE", "--compare", "--steps", "60", "--device", device.type)
    steps, ours, plain = columns_of(child)
    assert steps[-1] == 60
    assert ours[-1] < 0.6 * ours[0]
    assert ours == pytest.approx(plain, rel=1e-3 if device.type == "cpu" else 1e-2)


def test_the_loss_in_fp8_follows_the_loss_without(device):
    child = train_lm(ROOT / "LICENSE", "--recipe", "fp8", "--steps", "60", "--device", device.type)
    _, without, fp8 = columns_of(child)
    assert fp8 != without
    assert fp8 == pytest.approx(without, rel=1e-2)


def test_ranks_under_torchrun_have_the_loss_of_one_process(device):
    arguments = ROOT / "LICENSE", "--steps", "40", "--device", device.type
    _, single = columns_of(train_lm(*arguments))
    _, parallel = columns_of(train_lm(*arguments, ranks=2 if device.type == "cpu" else 1))
    assert parallel == pytest.approx(single, abs=3e-4 if device.type == "cpu" else 1e-2)


def test_any_bytes_are_text(tmp_path):
    path = tmp_path / "utf 16.txt"
    path.write_text("Grüße, 世界\r\n" * 3, encoding="utf-16")
    assert train_lm(path, "--steps", "1").returncode == 0


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b"", "expected more than 64 bytes, got 0")]
)
def test_an_unusable_file_is_named(tmp_path, content, message):
    path = tmp_path / "text"
    if content is not None:
        path.write_bytes(content)
    child = train_lm(path)
    assert child.returncode == 2
    assert f"{path}: {message}" in child.stderr
