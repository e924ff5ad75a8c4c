"""Tiny random models of many families. Windows, caps and switches are small enough to act on a short text."""

import tiny
import torch
from transformers import AutoConfig

from carrylens.engine.saved import model_class

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 8}
LINEAR |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
GEMMA_4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "vocab_size_per_layer_input": 99}
ALTERNATING = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
LONG = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [3.0, 5.0, 7.0, 9.0]}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
MHA = {"num_key_value_heads": 4}

# The name in the manual's table, the family, and its settings.
FAMILIES = {
    "Llama": ("llama", {}),
    "Llama 4": ("llama4_text", {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2, "moe_layers": [1]}),
    "Mistral": ("mistral", {}),
    "Ministral": ("ministral", {"head_dim": 8, "sliding_window": 5}),
    "Mistral 3": ("mistral3", "mistral"),
    "Mixtral": ("mixtral", {"num_local_experts": 4}),
    "Gemma": ("gemma", {}),
    "Gemma 2": ("gemma2", {}),
    "Gemma 3": ("gemma3_text", {}),
    "Gemma 3 with vision": ("gemma3", "gemma3_text"),
    "Gemma 3n": (
        "gemma3n_text",
        ALTERNATING
        | {"head_dim": 8, "vocab_size_per_layer_input": 99, "hidden_size_per_layer_input": 8, "laurel_rank": 4}
        | {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.0] * 4},
    ),
    "Gemma 4": ("gemma4_text", GEMMA_4 | ALTERNATING | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}),
    "Gemma 4 with experts": (
        "gemma4_text",
        GEMMA_4
        | ALTERNATING
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    ),
    "Qwen2": ("qwen2", {}),
    "Qwen2-MoE": ("qwen2_moe", EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}),
    "Qwen3": ("qwen3", {}),
    "Qwen3-MoE": ("qwen3_moe", EXPERTS | {"num_experts": 4}),
    "Qwen3-Next": ("qwen3_next", LINEAR | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}),
    "Qwen3.5": ("qwen3_5_text", LINEAR),
    "LFM2": ("lfm2", {"layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 8}),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "sliding_window": 5}),
    "DeepSeek-V3": (
        "deepseek_v3",
        EXPERTS
        | MHA
        | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
        | {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6},
    ),
    "Phi": ("phi", {}),
    "Phi-3": ("phi3", MHA),
    "Phi-3 with LongRoPE": ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 20}),
    "GPT-2": ("gpt2", {}),
    "GPT-J": ("gptj", {"rotary_dim": 4}),
    "GPT-NeoX": ("gpt_neox", {}),
    "OPT": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.25}),
    "Falcon": ("falcon", {}),
    "OLMo": ("olmo", {}),
    "OLMo 2": ("olmo2", {}),
    "OLMo 3": ("olmo3", {"sliding_window": 5}),
    "OLMoE": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    "Granite": ("granite", {"residual_multiplier": 0.5, "embedding_multiplier": 2.0}),
    "GraniteMoE": ("granitemoe", {"num_local_experts": 4}),
    "GraniteMoE with a shared MLP": ("granitemoeshared", {"num_local_experts": 4, "shared_intermediate_size": 16}),
    "Cohere": ("cohere", {"logit_scale": 0.5}),
    "SmolLM3": ("smollm3", {}),
    "GLM-4": ("glm4", {"head_dim": 8}),
    "StarCoder2": ("starcoder2", {}),
}


def model(name):
    family, settings = FAMILIES[name]
    if isinstance(settings, dict):
        return tiny.model(family, **settings)
    config = AutoConfig.for_model(
        family, text_config=tiny.model(settings).config.to_dict(), vision_config=VISION | {"image_size": 8}
    )
    config.mm_tokens_per_image = 4
    torch.manual_seed(0)
    return model_class(config).from_config(config).eval()
