import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

from hf_models import VOCABULARY, make_model

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    make_model("olmoe", initializer_range=0.1).save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.train([str(ROOT / "LICENSE")], tokenizers.trainers.BpeTrainer(vocab_size=VOCABULARY))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.mark.large
@pytest.mark.parametrize(
    ("options", "saved"),
    [(["--fp8"], "model.safetensors"), (["--lora", "8"], "adapter_model.safetensors")],
    ids=["whole", "lora"],
)
def test_the_loss_falls(tmp_path, checkpoint, device, portable, options, saved):
    if portable:
        pytest.skip("another process chooses its own kernels")
    text = tmp_path / "text"  # so short that all batches are alike, and their losses compare
    text.write_text("Licensed under the Apache License, Version 2.0")
    script = [sys.executable, ROOT / "examples" / "finetune_hf.py", checkpoint, text]
    settings = ["--length", "32", "--rate", "3e-3", "--steps", "40", "--device", device.type]
    output = subprocess.check_output([*script, *settings, *options, "--save", tmp_path], text=True)
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]
    assert len(losses) == 40
    assert sum(losses[-5:]) < 0.97 * sum(losses[:5])
    assert (tmp_path / saved).exists()
