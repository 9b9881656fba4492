"""A few layers of each family that varies Llama's block, with its real heads.

Vocabularies, windows and budgets are small. Where a token takes every expert, there is no near tie
at which rounding could send it to another.
"""

from .scale import scaled
from .shapes import QWEN35_08B, Config

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
SMALL: Config = {
    "vocab_size": scaled(32000, 320),
    "hidden_size": 2048,
    "intermediate_size": 4096,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 4096,
}
EXPERTS = scaled(4, 2)
WINDOW: Config = {"sliding_window": 150}

HYBRID = QWEN35_08B | SMALL | {"head_dim": 256, "layer_types": [LINEAR, FULL]}
HYBRID_EXPERTS = HYBRID | {
    "linear_num_value_heads": 32,
    "num_experts": EXPERTS,
    "num_experts_per_tok": EXPERTS,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
QWEN35 = HYBRID | {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR]}
QWEN35_MOE = HYBRID_EXPERTS | {"model_type": "qwen3_5_moe_text"}
QWEN3_NEXT = HYBRID_EXPERTS | {"model_type": "qwen3_next"}
QWEN4_EXP = HYBRID_EXPERTS | {
    "model_type": "qwen4_exp_text",
    "hc_lowrank": scaled(320, 32),
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": scaled(256, 24),
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "ngram_vocab_size_base": 1000,
    "eos_token_id": 2,
}

GEMMA = SMALL | WINDOW | {"head_dim": 256, "final_logit_softcapping": 30.0}
GEMMA2 = GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 3.0}
GEMMA4 = GEMMA | {"model_type": "gemma4_text", "global_head_dim": 512}
GEMMA4_E2B = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": scaled(256, 32),
    "vocab_size_per_layer_input": SMALL["vocab_size"],
}
GEMMA4_A4B = GEMMA4 | {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": EXPERTS,
    "top_k_experts": EXPERTS,
    "moe_intermediate_size": 704,
}

LOCAL_EXPERTS = SMALL | {"num_local_experts": EXPERTS, "num_experts_per_tok": EXPERTS}
GPT_OSS = (LOCAL_EXPERTS | WINDOW) | {
    "model_type": "gpt_oss",
    "head_dim": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
MIXTRAL = LOCAL_EXPERTS | {"model_type": "mixtral"}
MINISTRAL3 = SMALL | {
    "model_type": "ministral3",
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": scaled(256, 32),
        "llama_4_scaling_beta": 0.1,
    },
}
GLM4_MOE = SMALL | {
    "model_type": "glm4_moe",
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": EXPERTS,
    "moe_intermediate_size": 1408,
}
PHI3 = SMALL | WINDOW | {"model_type": "phi3", "head_dim": 96, "num_key_value_heads": 16}
SMOLLM3 = SMALL | {"model_type": "smollm3", "no_rope_layer_interval": 2}
