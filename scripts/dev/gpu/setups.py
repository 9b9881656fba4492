"""Two set-ups of big models on small cards: their shapes, their flags, and miniatures of them."""

from .scale import scaled
from .shapes import LLAMA_8B, Config

# A: Llama-3.1-70B in Q4_K_M, with a long system prompt.
LLAMA_70B: Config = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
SYSTEM_PROMPT_TOKENS = 40_000
A_FLAGS = ["-ngl", "72"]
SMALL_A: Config = LLAMA_70B | {  # a row of a K-quant has at least 256 weights
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}

# B: Qwen3.8-Flash-Next in NVFP4, on an RTX 5090 with 91 GiB of host memory.
B_FLAGS = """
    --served-model-name brain --max-seq-len-override 262144 --num-tokens 262144 --gpu 0
    --max-running-requests 1 --cuda-graph-max-bs 1 --max-prefill-length 16384 --memory-ratio 0.85
    --moe-strategy offload --moe-cache-size 2048 --ple-backend disk
    --quant-backend moe.nvfp4=b12x --enable-cache-report
    --reasoning-parser qwen3 --tool-call-parser qwen3_coder
""".split()  # noqa: SIM905
LAYERS = "model.language_model.layers"
FLASH_NEXT: Config = {
    "model_type": "qwen4_exp_text",
    "vocab_size": scaled(248320, 320),
    "eos_token_id": 2,
    "hidden_size": 2560,
    "num_hidden_layers": 48,
    "full_attention_interval": 4,
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "quantization_config": {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {
            **{f"{LAYERS}.{n}.mlp.experts": {"quant_algo": "NVFP4"} for n in range(48)},
            f"{LAYERS}.1.ple.ple_embedding.ngram_embedding": {"quant_algo": "FP8"},
        },
    },
}
SMALL_B: Config = FLASH_NEXT | scaled(
    {"num_hidden_layers": 8},  # which have twice the experts that the cache holds
    {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
        "indexer_head_dim": 64,
    },
)
