"""Small transformers models with random weights, large enough that the gates' clamps matter."""

import torch
import transformers

import moefuse.hf  # noqa: F401

VOCABULARY = 96
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
FINE = {"moe_intermediate_size": 32}
FAMILIES = {
    "qwen3_moe": {**FINE, "num_experts": 6},
    "qwen3_5_moe_text": {
        **FINE,
        "num_experts": 6,
        "shared_expert_intermediate_size": 32,
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": {
        **FINE,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
    "olmoe": {"num_experts": 6},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "sliding_window": 8},
    "granitemoe": {"num_local_experts": 5},
    "nemotron_h": {
        **FINE,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 32,
        "head_dim": 16,
        "layers_block_type": ["attention", "moe"],
    },
}
UNFUSED = {
    "ergo": {
        **FINE,
        "num_experts": 6,
        "first_dense_intermediate_size": 32,
        "shared_intermediate_size": 32,
    },
}


def make_model(family, device="cpu", dtype=torch.float32, implementation="moefuse", **changes):
    sizes = COMMON | (FAMILIES | UNFUSED)[family] | changes
    config = transformers.AutoConfig.for_model(family, **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".experts." in name:
                parameter.normal_(0, 0.05 if "down" in name else 0.4)
    return model.to(device, dtype)


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "_apply_gate")]


def draw_tokens(device="cpu", batch=3, length=24):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(2, VOCABULARY, (batch, length), generator=generator).to(device)


def loss_and_gradients(model, tokens, forward=None):
    model.zero_grad()
    loss = (model if forward is None else forward)(
        input_ids=tokens, labels=tokens, use_cache=False
    ).loss
    loss.backward()
    trained = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss.detach(), **trained}
