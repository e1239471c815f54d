"""Tiny random Hugging Face models, with a tokenizer trained on the spot."""

import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.train.runs import TEXT

CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
_LLAMA_LIKE = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_ARCHITECTURES = {
    "llama": _LLAMA_LIKE | {"tie_word_embeddings": True},
    "qwen3": _LLAMA_LIKE,
    "mixtral": _LLAMA_LIKE | {"num_local_experts": 4},
    "qwen3_moe": _LLAMA_LIKE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "deepseek_v3": _SIZES
    | {
        "intermediate_size": 48,
        "moe_intermediate_size": 16,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
    }
    | {"n_routed_experts": 16, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    | {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8},
    "mistral": _LLAMA_LIKE | {"sliding_window": 6},
    "gpt_neox": _SIZES | {"intermediate_size": 48},
    "gemma2": _LLAMA_LIKE
    | {"final_logit_softcapping": 2.0, "sliding_window": 6, "attn_logit_softcapping": None},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "gpt2": _SIZES | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}
_WITH_TOWERS = {
    "gemma3": (
        _LLAMA_LIKE | {"sliding_window": 6},
        {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2},
    ),
    "qwen3_5": (
        _LLAMA_LIKE | {"layer_types": ["full_attention"] * 2},
        {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
    ),
}


@functools.cache
def tiny_tokenizer(chat_template=None, special=("<|start|>", "<|end|>")):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|endoftext|>", *special],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>", chat_template=chat_template
    )


def tiny_model(family, dtype=torch.float32, **changes):
    tokens, kind = (
        {"vocab_size": 320, "bos_token_id": 0, "eos_token_id": 0},
        transformers.AutoModelForCausalLM,
    )
    if family in _WITH_TOWERS:
        text, vision = _WITH_TOWERS[family]
        config = transformers.AutoConfig.for_model(family, text_config=tokens | text, vision_config=vision)
        kind = transformers.AutoModelForImageTextToText
    else:
        config = transformers.AutoConfig.for_model(
            family, **tokens, **_ARCHITECTURES.get(family, _LLAMA_LIKE) | changes
        )
    torch.manual_seed(5)
    return kind.from_config(config, dtype=dtype)


def save_tiny_model(folder, family, dtype=torch.float32, template=None, **saving):
    tiny_model(family, dtype).save_pretrained(folder, **saving)
    tiny_tokenizer(template).save_pretrained(folder)
    return folder
