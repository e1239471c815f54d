"""peft's adapters and transformers' `generate` on a sharded model, against the same calls on a whole one."""

import copy

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from tests.hsdp.reference import assert_same, assert_same_grads, assert_same_weights, mesh_of, sgd
from tests.ranks import preload, run_ranks

preload("peft", "transformers.models.llama.modeling_llama")


def _llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=22, num_hidden_layers=2, num_attention_heads=2
    )
    config.eos_token_id, config.initializer_range = None, 0.2
    return LlamaForCausalLM(config)


def _with_lora(**options):
    from peft import LoraConfig, get_peft_model

    # The head's adapter is in the root, which keeps its weights after a forward.
    targets = ["q_proj", "down_proj", "lm_head"]
    config = LoraConfig(
        r=3, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    return get_peft_model(_llama(), config)


def _sharded(reference, **options):
    model = copy.deepcopy(reference)
    for module in [
        *(each for each in model.modules() if type(each).__name__.endswith("DecoderLayer")),
        model,
    ]:
        fully_shard(module, mesh=mesh_of((2,)), **options)
    return model


def _tokens(rank=None):
    generator = torch.Generator().manual_seed(dist.get_rank() if rank is None else rank)
    return torch.randint(50, (2, 6), generator=generator)


def _assert_same_logits(model, reference):
    torch.testing.assert_close(model(_tokens()).logits, reference(_tokens()).logits)


def _train(model, reference, loss):
    optimizers = [sgd(model), sgd(reference)]
    for _ in range(2):
        loss(model, _tokens()).backward()
        for rank in range(2):
            (loss(reference, _tokens(rank)) / 2).backward()
        assert_same_grads(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, reference)


def _next_token_loss(model, tokens):
    return model(tokens, labels=tokens).loss


def _merging(reshard, mode):
    reference = _with_lora()
    model, unmerged = _sharded(reference, reshard_after_forward=reshard), copy.deepcopy(reference)
    with mode():
        for change in ("merge_adapter", "unmerge_adapter"):
            # A forward with no backward leaves weights gathered.
            model(_tokens())
            for each in (model, reference):
                getattr(each, change)()
            assert_same_weights(model, reference)
            _assert_same_logits(model, reference)
            is_merged = not torch.allclose(reference.lm_head.weight, unmerged.lm_head.weight, atol=1e-6)
            assert is_merged == (change == "merge_adapter")
    _train(model, reference, _next_token_loss)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("reshard", [None, False])
def test_a_merge_reaches_the_shards_and_the_next_forward(reshard, mode):
    run_ranks(2, _merging, reshard, mode)


def _against_the_base(order, reshard, options):
    def loss(model, tokens):
        def base():
            with torch.no_grad(), model.disable_adapter():
                return model(tokens).logits

        if order == "base first":
            target, logits = base(), model(tokens).logits
        else:
            logits, target = model(tokens).logits, base()
        assert not torch.allclose(logits, target)
        return (logits - target).square().mean()

    reference = _with_lora(**options)
    _train(_sharded(reference, reshard_after_forward=reshard), reference, loss)


@pytest.mark.parametrize("order", ["base first", "base between forward and backward"])
@pytest.mark.parametrize(
    ("reshard", "options"), [(None, {}), (False, {}), (True, {"use_dora": True})], ids=str
)
def test_training_against_the_model_with_its_adapter_disabled(order, reshard, options):
    run_ranks(2, _against_the_base, order, reshard, options)


def _unloading(before, safe_merge, options):
    reference = _with_lora(**options)
    model = _sharded(reference, reshard_after_forward=False if before == "all kept" else None)
    _train(model, reference, _next_token_loss)
    model(_tokens())
    if before in ("reshard", "unshard"):
        getattr(model, before)()
    for each in (model, reference) if before == "load" else ():
        each.load_state_dict({name: 2 * value for name, value in each.state_dict().items()})
    merged, expected = (each.merge_and_unload(safe_merge=safe_merge) for each in (model, reference))
    model.reshard()
    ours, theirs = merged.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys()
    for name, whole in theirs.items():
        assert_same(ours[name], whole, name)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=str)
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("before", ["root kept", "all kept", "reshard", "unshard", "load"])
def test_merge_and_unload_after_a_forward_gives_the_merged_weights(before, safe_merge, options):
    run_ranks(2, _unloading, before, safe_merge, options)


def _unloading_into_an_inexact_copy(fault):
    policy = MixedPrecisionPolicy(torch.bfloat16 if fault == "cast" else None)
    model = _sharded(_with_lora(), mp_policy=policy)
    model(_tokens())
    if fault == "outdated":
        for param in model.parameters():
            param.detach().mul_(2)
    with pytest.raises(RuntimeError, match=r"lm_head.base_layer.weight was unwrapped.*call reshard\(\)"):
        model.merge_and_unload()


@pytest.mark.parametrize("fault", ["cast", "outdated"])
def test_merge_and_unload_into_a_copy_that_cannot_be_kept_raises(fault):
    run_ranks(2, _unloading_into_an_inexact_copy, fault)


@torch.no_grad()
def _generate(model, length):
    return model.generate(input_ids=_tokens(), max_new_tokens=length, do_sample=False, pad_token_id=0)


def _generating(how):
    reference = _with_lora() if "peft" in how else _llama()
    model = _sharded(reference, reshard_after_forward=False if "kept" in how else None)
    if "registered" in how:
        register_fsdp_forward_method(model, "generate")
    for lengths in ([2, 5], [4, 1]):
        if "unsharded" in how:
            model.unshard()
        length = lengths[dist.get_rank()]
        assert torch.equal(_generate(model, length), _generate(reference, length))
    if "kept" in how and dist.get_rank() == 1:
        assert torch.equal(_generate(model, 3), _generate(reference, 3))
    model.reshard()
    _train(model, reference, _next_token_loss)


@pytest.mark.parametrize(
    "how", ["plain", "kept", "registered", "peft, registered", "peft, registered, kept", "peft, unsharded"]
)
def test_generating_unequal_lengths_and_alone_on_kept_weights(how):
    run_ranks(2, _generating, how)
