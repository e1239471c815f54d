"""Under `sharded_trainer`, an inference engine and a moving average get what the plain trainer gives them."""

from unittest import mock

import datasets
import peft
import pytest
import torch
import transformers
import trl
from trl.generation import vllm_generation

from hyper_parallel.integrations import sharded_trainer
from tests.clients.trainer_runs import Run, assert_same, finish, rank, trainer_class, world_size
from tests.ranks import run_ranks
from tests.train.tiny_hf import tiny_tokenizer


class StandIn:
    """It takes the place of TRL's client, since vLLM needs a GPU. It records each set of weights."""

    def __init__(self, **_):
        self.updates, self.failure = [], None

    def init_communicator(self, device):
        pass

    def update_named_params(self, metadata, pairs):
        if self.failure:
            raise self.failure
        received = [(name, tensor.clone()) for name, tensor in pairs]
        assert [
            (name, str(t.dtype).removeprefix("torch."), list(t.shape)) for name, t in received
        ] == metadata
        self.pending = dict(received)
        assert len(self.pending) == len(received)

    def reset_prefix_cache(self):
        self.updates.append(vars(self).pop("pending"))

    def generate(self, prompts, n, **_):
        completions = [[prompt[0], 7 + at, 9][: 2 + at] for prompt in prompts for at in range(n)]
        logprobs = [[[0.0]] * len(completion) for completion in completions]
        return {"prompt_ids": prompts, "completion_ids": completions, "logprobs": logprobs}


def _by_length(completion_ids, **_):
    return [float(len(ids)) for ids in completion_ids]


def _grpo(model, lora, folder, sharded):
    args = trl.GRPOConfig(
        str(folder),
        use_cpu=True,
        bf16=False,
        use_vllm=True,
        vllm_mode="server",
        vllm_importance_sampling_correction=False,
        num_generations=2,
        per_device_train_batch_size=4 // world_size(),
        max_completion_length=4,
        max_steps=3,
        optim="sgd",
        learning_rate=0.5,
        shuffle_dataset=False,
        save_strategy="no",
        disable_tqdm=True,
        ddp_timeout=120,
    )
    # With padding, GPT-2's positions would depend on a rank's batch.
    rows = datasets.Dataset.from_dict({"prompt": list("abcdef")})
    config = peft.LoraConfig(r=3, task_type="CAUSAL_LM", **lora) if lora else None
    with mock.patch.multiple(vllm_generation, VLLMClient=StandIn, is_vllm_available=lambda **_: True):
        return trainer_class(trl.GRPOTrainer, sharded, muon=False)(
            str(model), _by_length, args, rows, processing_class=tiny_tokenizer(), peft_config=config
        )


def _updates(model, lora, folder, sharded):
    torch.manual_seed(0)
    trainer = _grpo(model, lora, folder, sharded)
    trainer.train()
    return None if rank() else trainer.vllm_generation.vllm_client.updates


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", None),
        ("qwen3", {"target_modules": ["v_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn"], "use_dora": True, "bias": "all", "fan_in_fan_out": True}),
    ],
)
def test_the_engine_gets_the_weights_that_plain_trl_sends(models, tmp_path, family, lora):
    expected = _updates(models(family), lora, tmp_path, False)
    found = run_ranks(2, _updates, models(family), lora, tmp_path, True)[0]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    plain = transformers.AutoModelForCausalLM.from_pretrained(models(family))
    assert len(found) == 3 and found[2].keys() == dict(plain.named_parameters()).keys()
    assert max((found[2][name] - found[1][name]).abs().max() for name in found[2]) > 1e-4


def _failures(model, folder):
    trainer = _grpo(model, None, folder, True)
    if rank() == 0:
        trainer.vllm_generation.vllm_client.failure = ConnectionError("The server is down.")
    with pytest.raises(RuntimeError if rank() else ConnectionError, match="The server is down"):
        trainer.train()
    for lora, words in [
        ({"target_modules": ["embed_tokens"]}, "embed_tokens has LoRA on a tied weight"),
        ({"target_modules": ["v_proj"], "trainable_token_indices": [1]}, "trainable_token_indices"),
    ]:
        with pytest.raises(ValueError, match=words):
            _grpo(model, lora, folder, True)

    class OwnWay(transformers.Trainer):
        pass

    with pytest.raises(ValueError, match="OwnWay sends weights in a way of its own"):
        sharded_trainer(OwnWay, muon=False)(transformers.AutoModel.from_pretrained(model), trainer.args)


def test_a_server_that_is_down_and_weights_that_cannot_be_merged_raise_on_every_rank(models, tmp_path):
    run_ranks(2, _failures, models("llama"), tmp_path)


def _averaged(run, folder, sharded):
    trainer = run.trainer(folder, sharded)
    trainer.add_callback(trl.BEMACallback(update_freq=2, update_after=1))
    trainer.train()
    assert trainer.pop_callback(trl.BEMACallback).running_model is not None
    return finish(trainer), transformers.AutoModelForCausalLM.from_pretrained(folder / "bema").state_dict()


def test_bema_saves_the_plain_trainers_average(models, tmp_path):
    run = Run(models("llama"), "SFT").but(max_steps=5, eval_strategy="no")
    expected, average = _averaged(run, tmp_path / "plain", False)
    result, found = run_ranks(2, _averaged, run, tmp_path / "sharded", True)[0]
    assert_same(result, expected)
    torch.testing.assert_close(found, average, rtol=0, atol=1e-5)
