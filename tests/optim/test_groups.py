import re

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune

from hyper_parallel.optim import MatrixView, Muon, muon_param_groups
from tests.optim.families import tiny_model


def assignment(model, **options):
    """A view for Muon; for AdamW, whether there is weight decay."""
    groups = muon_param_groups(model, **options)
    assert sorted(id(p) for g in groups for p in g["params"]) == sorted(
        id(p) for p in model.parameters() if p.requires_grad
    )
    return {
        name: g["view"] if g["use_muon"] else "weight_decay" not in g
        for g in groups
        for name in g["param_names"]
    }


def hugging_face(kind, **sizes):
    transformers = pytest.importorskip("transformers")
    small = {
        "vocab_size": 50,
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "pad_token_id": 0,
    }
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **small, **sizes)
        )


def test_gpt2_has_a_tied_head_and_transposed_fused_weights():
    found = assignment(hugging_face("gpt2", n_positions=128))
    assert found["transformer.h.0.attn.c_attn.weight"] == MatrixView(split=(32, 32, 32), transposed=True)
    assert found["transformer.h.0.mlp.c_fc.weight"] == MatrixView(transposed=True)
    assert found["transformer.h.0.mlp.c_proj.weight"] == MatrixView(transposed=True), "of wpe's shape"
    assert found["transformer.wte.weight"] is found["transformer.wpe.weight"] is True
    assert found["transformer.ln_f.weight"] is found["transformer.h.0.attn.c_attn.bias"] is False
    assert "lm_head.weight" not in found


def test_fused_weights_with_grouped_query_attention_and_experts():
    found = assignment(hugging_face("phi3", num_key_value_heads=2, intermediate_size=40))
    assert found["model.layers.0.self_attn.qkv_proj.weight"] == MatrixView(split=(32, 16, 16))
    assert found["model.layers.0.mlp.gate_up_proj.weight"] == MatrixView(split=(40, 40))
    assert found["lm_head.weight"] is True
    found = assignment(hugging_face("mixtral", num_key_value_heads=2, intermediate_size=40))
    assert found["model.layers.0.mlp.experts.gate_up_proj"] == MatrixView(split=(40, 40))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.pos_embed = nn.Parameter(torch.zeros(1, 5, 8))
        self.experts = nn.Parameter(torch.zeros(4, 8, 3))
        self.conv, self.up, self.norm = nn.Conv1d(4, 8, 3), nn.ConvTranspose2d(4, 8, 3), nn.LayerNorm((4, 8))
        self.attention = nn.MultiheadAttention(8, 2)
        self.blocks = nn.Sequential(
            checkpoint_wrapper(nn.Linear(8, 8)), nn.Linear(8, 8).requires_grad_(False)
        )
        self.head = nn.Linear(8, 3)


def test_modules_tell_what_a_weight_is():
    found = assignment(torch.compile(Model()))
    assert {name: view for name, view in found.items() if isinstance(view, MatrixView)} == {
        "experts": MatrixView(),
        "conv.weight": MatrixView(convolution=True),
        "up.weight": MatrixView(convolution=True, transposed=True),
        "attention.in_proj_weight": MatrixView(split=(8, 8, 8)),
        "attention.out_proj.weight": MatrixView(),
        "blocks.0.weight": MatrixView(),
    }
    assert [name for name, decays in found.items() if decays is True] == ["pos_embed", "head.weight"]


def test_transposed_experts_step_as_their_separate_matrices():
    found = assignment(tiny_model("llama4_text"))
    assert found["model.layers.0.feed_forward.experts.gate_up_proj"] == MatrixView(
        split=(80, 80), transposed=True
    )
    assert found["model.layers.0.feed_forward.experts.down_proj"] == MatrixView(transposed=True)


def test_a_head_without_a_name_is_known_by_the_vocabulary():
    found = assignment(nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 50)))
    assert (found["1.weight"], found["2.weight"]) == (MatrixView(), True)


def test_patterns_override():
    view = MatrixView(split=(4, 4))
    found = assignment(Model(), muon="head.weight", adamw=["attention.*"], views={"blocks.*.weight": view})
    assert (found["head.weight"], found["attention.in_proj_weight"], found["blocks.0.weight"]) == (
        MatrixView(),
        True,
        view,
    )
    with pytest.raises(ValueError, match=r"matches no parameter.*head\.weight"):
        muon_param_groups(Model(), muon="haed.weight")
    with pytest.raises(ValueError, match="both"):
        muon_param_groups(Model(), muon="experts", adamw="exp*")


def test_a_tied_weight_is_stepped_once_and_groups_may_go_to_two_optimizers():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    matrices, _ = muon_param_groups(model)
    model(torch.randn(4, 8)).square().sum().backward()
    alone = nn.Parameter(model[0].weight.detach().clone())
    alone.grad = model[0].weight.grad
    Muon([matrices]).step()
    Muon([alone], adjust_lr_fn="match_rms_adamw").step()
    assert torch.equal(model[1].weight, alone)


class Holder(nn.Module):
    def __init__(self, **held):
        super().__init__()
        for name, module in held.items():
            self.add_module(name, module)


def by_identity(model, **options):
    found = assignment(model, **options)
    names = {
        p: n for g in muon_param_groups(model) for n, p in zip(g["param_names"], g["params"], strict=True)
    }
    return {param: found[name] for param, name in names.items()}


def _layers_of_every_kind():
    attention = Holder(qkv=nn.Linear(8, 16), o_proj=nn.Linear(8, 8))
    attention.head_dim = 4
    block = Holder(attention=attention, fc1=nn.Linear(8, 12), fc2=nn.Linear(6, 8), output=nn.Linear(8, 8))
    filters = Holder(mixing=nn.Conv1d(4, 8, 3), depthwise=nn.Conv1d(4, 4, 3, groups=4))
    return Holder(
        embed=nn.Embedding(9, 8), blocks=nn.ModuleList([block]), filters=filters, classifier=nn.Linear(8, 3)
    )


WRAPPERS = {
    "checkpointing": checkpoint_wrapper,
    "compile": lambda module: torch.compile(module, backend="eager"),
    "one's own": lambda module: Holder(inner=module),
    "with dropout": lambda module: nn.Sequential(nn.Dropout(), module),
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "hook of spectral_norm": nn.utils.spectral_norm,
    "prune": lambda module: prune.identity(module, "weight"),
}


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_around_each_layer_changes_no_group(wrapper, per_head):
    model = _layers_of_every_kind()
    plain = assignment(model, per_head=per_head)
    assert plain["blocks.0.attention.qkv.weight"].split == ((4,) * 4 if per_head else (8, 4, 4))
    layers = [name.removesuffix(".weight") for name in plain if name.endswith("weight")]
    for name in layers:
        model.set_submodule(name, WRAPPERS[wrapper](model.get_submodule(name)))
    for root in model, nn.DataParallel(model), Holder(net=model):
        found = by_identity(root, per_head=per_head)
        for name in layers:
            weight = max(model.get_submodule(name).parameters(), key=torch.numel)
            assert found[weight] == plain[f"{name}.weight"], name


@pytest.mark.parametrize(
    "options",
    [
        {"task_type": "SEQ_CLS"},
        {"trainable_token_indices": [1, 2, 3]},
        {"modules_to_save": ["qkv_proj", "gate_up_proj", "embed_tokens", "input_layernorm"]},
        {"modules_to_save": ["self_attn"]},
        {"target_modules": ["score", "embed_tokens", "o_proj", "qkv_proj"]},
    ],
    ids=str,
)
def test_peft_changes_no_group(options):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Phi3Config(
        **sizes, num_hidden_layers=1, intermediate_size=40, num_labels=3, pad_token_id=0
    )
    model = transformers.Phi3ForSequenceClassification(config)
    plain = assignment(model, per_head=True)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": ["down_proj"]} | options))
    trained = assignment(model)
    assert len(trained) > 2
    for name, group in assignment(model.requires_grad_(), per_head=True).items():
        bare = re.sub(
            r"base_model.model.|.(modules_to_save.default|original_module|token_adapter|base_layer)", "", name
        )
        if adapter := re.match(r"(.*)\.(lora_|trainable_tokens)", bare):
            assert group == (True if plain[f"{adapter[1]}.weight"] is True else MatrixView()), name
        else:
            assert group == plain[bare], name


def test_a_class_name_does_not_make_a_matrix_a_norm():
    def named(name, base, *arguments, **shapes):
        module = type(name, (base,), {})(*arguments)
        for key, shape in shapes.items():
            module.register_parameter(key, nn.Parameter(torch.ones(shape)))
        return module

    model = Holder(
        a=named("LayerNormLinear", nn.Linear, 4, 8, norm_weight=(2, 2)),
        b=named("LayerNormLinear", nn.Module, weight=(8, 4), layer_norm_weight=(2, 2)),
        c=named("ConvWithNorm", nn.Conv2d, 4, 8, 3),
        d=named("NormalizedExperts", nn.Module, up=(2, 8, 4)),
        e=named("Conv1D", nn.Linear, 4, 8),
        f=named("LayerNormMLP", nn.Module, fc1_weight=(8, 4)),
        to_bias=nn.Linear(4, 8),
        table=named("EmbeddingWithNorm", nn.Embedding, 9, 4),
        q_norm=named("CohereLayerNorm", nn.Module, weight=(2, 4)),
        gated=named("LinearAttentionRMSNormGated", nn.Module, weight=(2, 4)),
    )
    found = {name: group for name, group in assignment(model).items() if group is not False}
    matrices = ["a.weight", "b.weight", "c.weight", "d.up", "e.weight", "f.fc1_weight", "to_bias.weight"]
    assert found == dict.fromkeys(matrices, MatrixView()) | {"table.weight": True}
    assert assignment(model, version=2)["a.weight"] is False
