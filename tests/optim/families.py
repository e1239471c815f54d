"""transformers' causal language models at a tiny size, and what each computes with its weights."""

import warnings
from collections import defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode

HIDDEN, HEADS, VOCABULARY, LENGTH = 48, 4, 200, 64
_SIZES = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    (HIDDEN, "hidden_size d_model n_embd dim emb_dim word_embed_proj_dim embedding_size lru_width"),
    (HIDDEN, "embedding_dim attention_hidden_size"),
    (HEADS, "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads"),
    (2, "num_key_value_heads num_kv_heads num_experts_per_tok moe_topk top_k_experts linear_num_key_heads"),
    (12, "head_dim kv_channels d_head attention_head_dim swa_head_dim mamba_d_head"),
    (80, "intermediate_size ffn_dim n_inner dff decoder_ffn_dim ffn_hidden_size intermediate_size_mlp"),
    (20, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (20, "expert_ffn_hidden_size d_inner"),
    (6, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace"),
    (4, "rotary_dim linear_num_value_heads"),
    (8, "qk_rope_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state state_size"),
    (8, "ssm_state_size mamba_n_heads"),
    (16, "qk_nope_head_dim hidden_size_per_layer_input chunk_size mamba_chunk_size"),
    (10, "v_head_dim"),
    (28, "kv_lora_rank q_lora_rank"),
]
_UNSET = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}
_SPECIAL = {
    "bailing_hybrid": {"n_group": 1, "topk_group": 1, "num_experts": 8},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": HIDDEN, "ffn_hidden_size": 20},
    },
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 96, "mamba_d_head": 12},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kimi_linear": {"num_experts_per_token": 2},
    "kolibri1_1": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "stablelm": {"partial_rotary_factor": 0.5},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 96,
        "num_hidden_layers": 9,
        "attn_layer_period": 3,
        "attn_layer_offset": 2,
    },
    "zamba2": {"attention_hidden_size": 96, "layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "_grouped_mm": (0, 1)}


def tiny_config(family, **overrides):
    import transformers

    def shrunk(config):
        known = {
            key: 1 if key in _UNSET and value is None else value for key, value in config.to_dict().items()
        }
        sizes = {key: size for size, keys in _SIZES for key in keys.split() if type(known.get(key)) is int}
        sizes |= {key: 4 for key in _DEPTHS if type(known.get(key)) is int}
        sizes |= {key: 0 for key, value in known.items() if key.endswith("token_id") and value}
        if "qk_rope_head_dim" in sizes:
            sizes |= {"num_key_value_heads": HEADS}
            sizes.pop("head_dim", None)
        for key in config.sub_configs:
            if isinstance(inner := getattr(config, key, None), transformers.PreTrainedConfig):
                sizes[key] = {"model_type": inner.model_type, **shrunk(inner)}
        return sizes

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sizes = shrunk(transformers.AutoConfig.for_model(family)) | _SPECIAL.get(family, {}) | overrides
        return transformers.AutoConfig.for_model(family, **sizes)


def tiny_model(family, **overrides):
    return model_of(tiny_config(family, **overrides))


def model_of(config):
    import transformers

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.device("meta"):
            size = sum(p.numel() for p in transformers.AutoModelForCausalLM.from_config(config).parameters())
        if size > 40_000_000:
            raise MemoryError(f"{config.model_type} still has {size} parameters")
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config).float().eval()


class Uses(TorchDispatchMode):
    """For each parameter: the dims that products sum over, and how its outputs are cut and grouped."""

    def __init__(self, model):
        super().__init__()
        self._params = {p.untyped_storage().data_ptr(): (name, p) for name, p in model.named_parameters()}
        self._outputs, self.depthwise = {}, set()
        self.summed, self.taken, self.grouped_by = defaultdict(set), defaultdict(set), defaultdict(set)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name == "convolution" and 1 < args[-1] == args[0].size(1):
            self.depthwise.add(self._params.get(args[1].untyped_storage().data_ptr(), [None])[0])
        for at, inner in zip(_PRODUCTS.get(name, ()), (-1, -2), strict=False):
            if found := self._params.get(args[at].untyped_storage().data_ptr()):
                key, param = found
                dims = [
                    d
                    for d in range(param.dim())
                    if param.stride(d) == args[at].stride(inner) and param.size(d) > 1
                ]
                self.summed[key].update(dims)
                if inner == -2 and result.is_contiguous():
                    self._outputs[result.untyped_storage().data_ptr()] = key, result
        if func.is_view and args[0].untyped_storage().data_ptr() in self._outputs:
            key, output = self._outputs[args[0].untyped_storage().data_ptr()]
            columns = torch.arange(output.size(-1)).repeat(output.numel() // output.size(-1))
            for view in result if isinstance(result, list | tuple) else [result]:
                self.grouped_by[key] |= {view.size(-1)} - {LENGTH, output.size(-1)}
                seen = columns.as_strided(view.shape, view.stride(), view.storage_offset()).unique().tolist()
                if 0 < len(seen) < output.size(-1):
                    self.taken[key].add(tuple(seen))
        return result


def uses_of(model):
    with torch.no_grad(), Uses(model) as uses:
        model(
            input_ids=torch.randint(1, VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0)),
            use_cache=False,
        )
    return uses
