"""Small models with random weights, saved under the names that each family's releases use."""

import dataclasses
import re
from collections import Counter

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

# Each config takes those of these settings that it has.
SMALL = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 320),
    **dict.fromkeys(["hidden_size", "d_model", "out_hidden_size", "projector_hidden_size"], 128),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "ffn_dim"], 192),
    **dict.fromkeys(["dense_intermediate_size", "projection_intermediate_size"], 192),
    **dict.fromkeys(["num_hidden_layers", "depth", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 192),
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    # Experts.
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "num_experts_per_token", "top_k_experts"], 2),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 96),
    **dict.fromkeys(["shared_intermediate_size", "moe_shared_expert_intermediate_size"], 96),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "num_dense_layers"], 1),
    # Latent attention and its indexer.
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank"], 64),
    **dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 32),
    "index_n_heads": 4,
    # Linear attention and state-space mixers.
    **dict.fromkeys(["linear_num_heads", "linear_num_key_heads", "linear_num_value_heads"], 4),
    **dict.fromkeys(["linear_head_dim", "linear_key_head_dim", "linear_value_head_dim"], 32),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads"], 8),
    **dict.fromkeys(["mamba_d_head", "mamba_head_dim"], 32),
    **dict.fromkeys(["mamba_d_state", "ssm_state_size", "state_size"], 16),
    **dict.fromkeys(["mamba_chunk_size", "chunk_size"], 16),
    "mamba_d_ssm": 256,
    "n_groups": 1,
    # Vision towers.
    "num_position_embeddings": 16,
    "patch_size": 4,
    "image_size": 16,
}

HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
CONVOLVED = {"layer_types": ["conv", "full_attention"]}
SECOND_IS_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
LATENT = {"num_key_value_heads": 4}
BIASED_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
QWEN_TOWER = {"deepstack_visual_indexes": [0]}
GEMMA4 = SLIDING | {"global_head_dim": 64, "hidden_size_per_layer_input": 32}
GEMMA4_TOWER = {"position_embedding_size": 16}

# What else each model type needs: a layer of each of its kinds, and the keys that its releases have
# and vLLM reads. Some types come both without experts and with them.
DENSE = {
    "falcon": {},
    "falcon_h1": {},
    "gemma2": {},
    "gemma3": {"text_config": SLIDING, "mm_tokens_per_image": 4},
    "gemma3_text": SLIDING,
    "gemma4": {"text_config": GEMMA4 | {"num_experts": None}, "vision_config": GEMMA4_TOWER},
    "gpt_neox": {},
    "granite": {},
    "granitemoehybrid": HYBRID | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "lfm2": CONVOLVED | {"conv_dim": 128, "block_dim": 128},
    "llama": {"tie_word_embeddings": True},
    "mamba": {},
    "mamba2": {"num_heads": 8},
    "mistral": {},
    "mistral3": {},
    "mllama": {
        "text_config": {"cross_attention_layers": [1]},
        "vision_config": {
            "attention_heads": 4,
            "num_global_layers": 1,
            "intermediate_layers_indices": [0],
            "vision_output_dim": 256,
        },
    },
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention", "mlp"]},
    "olmo_hybrid": HYBRID | {"linear_allow_neg_eigval": False},
    "opt": {},
    "phi3": {},
    "qwen2": {},
    "qwen2_5_vl": {"text_config": MROPE},
    "qwen3": {},
    "qwen3_5": {"text_config": HYBRID},
    "qwen3_vl": {"text_config": MROPE, "vision_config": QWEN_TOWER},
}
WITH_EXPERTS = {
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT | BIASED_ROUTER,
    "deepseek_v32": LATENT | BIASED_ROUTER,
    "deepseek_v4": {
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_ratios": [4, 128],
        "num_key_value_heads": 1,
        "head_dim": 512,
        "o_groups": 2,
        "o_lora_rank": 64,
    },
    "gemma4": {"text_config": GEMMA4 | {"enable_moe_block": True}, "vision_config": GEMMA4_TOWER},
    "glm4_moe": {"head_dim": 32},
    "glm5_next": {
        "text_config": {
            **LATENT,
            **BIASED_ROUTER,
            **SECOND_IS_SPARSE,
            "layer_types": ["linear_attention", "indexed_attention"],
            "qk_rope_head_dim": 0,
            "mhc": True,
            "mla_use_nope": True,
            "indexer_rope_interleave": True,
            "num_nextn_predict_layers": 0,
        },
    },
    "gpt_oss": {},
    "granitemoe": {},
    "granitemoehybrid": HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": {
        **LATENT,
        **HYBRID,
        "q_lora_rank": None,
        "mla_use_nope": True,
        "first_k_dense_replace": 1,
        "linear_attn_config": {
            "kda_layers": [1],
            "full_attn_layers": [2],
            "head_dim": 32,
            "num_heads": 4,
            "short_conv_kernel_size": 4,
        },
    },
    "lfm2_moe": CONVOLVED,
    "llama4": {
        "text_config": {"num_experts_per_tok": 1},
        "vision_config": {
            "intermediate_size": 512,
            "vision_output_dim": 64,
            "projector_input_dim": 64,
            "projector_output_dim": 64,
        },
    },
    "minimax_m2": {"rotary_dim": 16, "use_routing_bias": True, "scoring_func": "sigmoid"},
    "minimax_m3_vl": {"text_config": {"rotary_dim": 16, "shared_intermediate_size": 192}},
    # As in Mistral Small 4, the stack of gate and up projections is square.
    "mistral3": {
        "text_config": {
            **LATENT,
            "model_type": "mistral4",
            "architectures": ["Mistral4ForCausalLM"],
            "moe_intermediate_size": 64,
        }
    },
    "mixtral": {},
    "nemotron_h": {},
    "olmoe": {},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "qwen2_moe": {},
    "qwen3_5_moe": {"text_config": HYBRID},
    "qwen3_moe": {},
    "qwen3_next": HYBRID,
    "qwen3_omni_moe": {
        "thinker_config": {
            "text_config": MROPE | {"head_dim": 32},
            "vision_config": QWEN_TOWER | {"image_size": 16, "apply_vit_abs_pos_embed": True},
            "audio_config": {"downsample_hidden_size": 8, "output_dim": 128},
            "vision_start_token_id": 151652,
        },
        "talker_config": {
            "text_config": MROPE | {"head_dim": 32, "shared_expert_intermediate_size": 96},
            "code_predictor_config": {"num_code_groups": 2},
            "num_code_groups": 2,
            "thinker_hidden_size": 128,
            "spatial_merge_size": 2,
        },
        "code2wav_config": {"codebook_size": 16, "decoder_dim": 64},
    },
    "qwen3_vl_moe": {"text_config": MROPE | {"norm_topk_prob": True}, "vision_config": QWEN_TOWER},
    "step3p7": {
        "text_config": SECOND_IS_SPARSE | {"share_expert_dim": 96, "sliding_window": 64},
        "vision_config": {"mlp_ratio": 1.5},
    },
}

# Where what transformers saves differs from the family's releases, which are what vLLM expects.
RELEASED_NAMES = {
    "deepseek_v4": {
        r"^model\.": "",
        r"hc_head\.hc_": "hc_head_",
        "embed_tokens": "embed",
        r"attn\.norm": "attn.kv_norm",
    },
    "gemma3": {r"^vision_tower\.": "vision_tower.vision_model."},
    "olmo_hybrid": {
        "attention_layer_norm": "input_layernorm",
        "feedforward_layer_norm": "post_attention_layernorm",
    },
    "kimi_linear": {r"0\.block_sparse_moe": "0.mlp"},
}
RELEASED_CLASSES = {"phimoe": "PhiMoEForCausalLM"}
RELEASED_TRANSPOSED = {"qwen3_vl_moe"}


def model_class(model_type):
    """transformers' class for the whole model, with its head and its towers."""
    names = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    )
    return getattr(tf, names[model_type])


def generate(model_type, experts, folder):
    kind, special = tf.CONFIG_MAPPING[model_type], (WITH_EXPERTS if experts else DENSE)[model_type]
    config = kind(**_small_settings(kind(), special))
    with torch.device("meta"):
        size = model_class(model_type)._from_config(config).num_parameters()
    assert size < 20e6, f"{model_type} has a size that SMALL does not name: {config}"
    model_class(model_type)._from_config(config, dtype=torch.bfloat16).save_pretrained(folder)

    file = folder / "model.safetensors"
    tensors = _randomized(load_file(file))
    for saved, released in RELEASED_NAMES.get(model_type, {}).items():
        tensors = {re.sub(saved, released, name): tensor for name, tensor in tensors.items()}
    if model_type in RELEASED_TRANSPOSED:
        tensors |= {name: x.mT.contiguous() for name, x in tensors.items() if ".experts." in name}
    save_file(tensors, file, metadata={"format": "pt"})
    if model_type in RELEASED_CLASSES:
        config.architectures = [RELEASED_CLASSES[model_type]]
        config.save_pretrained(folder)


def _small_settings(default, special):
    fields = {field.name for field in dataclasses.fields(default)}
    settings = {name: value for name, value in SMALL.items() if name in fields} | special
    for name, kind in default.sub_configs.items():
        part, wanted = getattr(default, name, None), special.get(name, {})
        if "model_type" in wanted:
            part = tf.AutoConfig.for_model(wanted["model_type"])
        if part or wanted:
            settings[name] = _small_settings(part or kind(), wanted)
    return settings


def _randomized(tensors):
    """Values that tell all tensors apart, even the norms and biases, which start as constants.

    Each matrix of a parent is twice as large as the one before, and a stack grows along both axes.
    So layers that an engine fuses decode wrongly, unless the converter made them share a scale.
    """
    generator, siblings = torch.Generator().manual_seed(0), Counter()
    for name, tensor in sorted(tensors.items()):
        if not tensor.is_floating_point():
            continue
        values = torch.randn(tensor.shape, generator=generator) / 64
        if tensor.ndim == 2:
            parent = name.rsplit(".", 2)[0]
            values *= 2 ** (siblings[parent] % 8)
            siblings[parent] += 1
        elif tensor.ndim == 3:
            rows, columns = (torch.logspace(0, 2, size, base=2) for size in tensor.shape[1:])
            values *= rows[:, None] * columns
        tensors[name] = values.to(tensor.dtype)
    return tensors
