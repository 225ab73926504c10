"""Fine-tunes a mixture-of-experts model of transformers on a text file.

    python examples/finetune_hf.py allenai/OLMoE-1B-7B-0924 README.md --lora 8 --save tuned

The model is a name on the Hugging Face Hub, or a folder. With --lora, which needs peft, only
adapters on its attention are trained. Otherwise all of it is, in FP32 parameters.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moefuse.hf


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="in UTF-8")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=512, help="in tokens")
    parser.add_argument("--rate", type=float, default=1e-4, help="of learning")
    parser.add_argument("--lora", type=int, metavar="RANK")
    parser.add_argument("--fp8", action="store_true", help="multiply in FP8 in the experts")
    parser.add_argument("--save", type=Path, metavar="FOLDER")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"{arguments.text}: {error}")
    tokenizer, device = (
        AutoTokenizer.from_pretrained(arguments.model),
        torch.device(arguments.device),
    )
    tokens = torch.tensor(tokenizer(text).input_ids)
    if len(tokens) < arguments.length:
        parser.error(f"{arguments.text}: expected {arguments.length} tokens, got {len(tokens)}")

    torch.manual_seed(0)  # for the adapters and the batches
    on_gpu = device.type == "cuda"
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model,
        experts_implementation="moefuse",  # the one line
        dtype=torch.bfloat16 if arguments.lora and on_gpu else torch.float32,
    ).to(device)
    if not moefuse.hf.describe_gates(model):
        parser.error(f"{arguments.model}: expected a model with transformers' experts, got none")
    model.gradient_checkpointing_enable()
    if arguments.lora:
        import peft

        adapters = peft.LoraConfig(r=arguments.lora, target_modules=r".*attn\.\w+_proj\w*")
        model = peft.get_peft_model(model, adapters)

    optimizer = torch.optim.AdamW(model.train().parameters(), arguments.rate)
    windows = tokens.unfold(0, arguments.length, 1)
    for step in range(1, arguments.steps + 1):
        batch = windows[torch.randint(len(windows), (arguments.batch,))].to(device)
        with (
            torch.autocast(device.type, torch.bfloat16, enabled=on_gpu),
            moefuse.autocast(moefuse.FP8Block(), enabled=arguments.fp8),
        ):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}", flush=True)

    if arguments.save:
        model.save_pretrained(arguments.save)
        tokenizer.save_pretrained(arguments.save)


if __name__ == "__main__":
    main()
