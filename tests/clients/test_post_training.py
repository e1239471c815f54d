"""More trainers under `sharded_trainer`, each saved and resumed. Those that sample are compared with DDP."""

import copy

import datasets
import peft
import pytest
import torch
import transformers
import trl
from torch.distributed.tensor import DTensor
from trl.experimental import gkd

from tests.clients.trainer_runs import (
    arguments,
    assert_same,
    dataset,
    finish,
    padded,
    token_lists,
    trainer_class,
)
from tests.ranks import run_ranks
from tests.train.tiny_hf import CHAT_TEMPLATE, tiny_tokenizer

SAVING = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "eval_strategy": "no"}


def _causal(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path)


def _prompts():
    return dataset("DPO", range(24)).select_columns("prompt")


def _share_of_letters(completions, **_):
    return [sum(map(str.isalpha, text)) / (len(text) + 1) for text in completions]


def _grpo(paths, **given):
    config = {"num_generations": 2, "max_completion_length": 6, "beta": 0.1}
    given |= {"model": _causal(paths[0]), "reward_funcs": _share_of_letters, "train_dataset": _prompts()}
    return trl.GRPOTrainer, trl.GRPOConfig, config, given


def _grpo_with_lora(paths):
    return _grpo(paths, peft_config=peft.LoraConfig(r=3, target_modules=["v_proj", "down_proj"]))


def _kto(paths):
    given = {"model": _causal(paths[0]), "train_dataset": dataset("DPO", range(12))}
    return trl.KTOTrainer, trl.KTOConfig, {}, given


def _reward(paths):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(paths[0], num_labels=1)
    return (
        trl.RewardTrainer,
        trl.RewardConfig,
        {},
        {"model": model, "train_dataset": dataset("DPO", range(24))},
    )


def _distillation(paths):
    given = {"model": _causal(paths[0]), "teacher_model": _causal(paths[1]), "train_dataset": _prompts()}
    return trl.DistillationTrainer, trl.DistillationConfig, {"max_completion_length": 6}, given


def _gkd(paths):
    roles = {"prompt": "user", "chosen": "assistant"}
    chats = [
        [{"role": roles[key], "content": row[key]} for key in roles] for row in dataset("DPO", range(24))
    ]
    given = {"model": _causal(paths[0]), "teacher_model": _causal(paths[1])}
    given["train_dataset"] = datasets.Dataset.from_dict({"messages": chats})
    return gkd.GKDTrainer, gkd.GKDConfig, {"max_new_tokens": 6}, given


def _with_images(rows):
    images = [torch.tensor(row["pixel_values"]) for row in rows if row["pixel_values"]]
    inputs = padded(rows)
    inputs["labels"] = inputs["labels"].masked_fill(inputs["labels"] == 1, -100)
    return inputs | ({"pixel_values": torch.stack(images)} if images else {})


def _llava(paths):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=4, patch_size=2)
    text = transformers.AutoConfig.from_pretrained(paths[1])
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=1)
    # One row in three has an image, so that at times only one rank runs the tower.
    rows = [
        {"input_ids": tokens, "pixel_values": []}
        if row % 3
        else {"input_ids": [1] * 4 + tokens, "pixel_values": torch.randn(3, 4, 4).tolist()}
        for row, tokens in enumerate(token_lists(24, seed=0))
    ]
    model = transformers.LlavaForConditionalGeneration(config)
    given = {"model": model, "train_dataset": rows, "data_collator": _with_images}
    return transformers.Trainer, transformers.TrainingArguments, {"ddp_find_unused_parameters": True}, given


def _train(make, paths, folder, sharded, checkpoint=None):
    datasets.disable_progress_bars()
    transformers.set_seed(0)
    plain_class, config_class, config, given = make(paths)
    tokenizer = copy.deepcopy(tiny_tokenizer(CHAT_TEMPLATE))
    tokenizer.pad_token = tokenizer.eos_token
    trainer = trainer_class(plain_class, sharded)(
        args=arguments(folder, config_class=config_class, **SAVING | config),
        processing_class=tokenizer,
        **given,
    )
    assert all(isinstance(param, DTensor) == sharded for param in trainer.model.parameters())
    trainer.train(checkpoint)
    result = finish(trainer)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    return result


@pytest.mark.parametrize(
    "make",
    [_grpo, _grpo_with_lora, _kto, _reward, _distillation, _gkd, _llava],
    ids=lambda make: make.__name__[1:],
)
def test_training_saving_and_resuming_equal_the_plain_trainer(models, tmp_path, make):
    paths = models("llama"), models("qwen3")

    def on_ranks(name, *args):
        return run_ranks(2, _train, make, paths, tmp_path / name, *args)[0]

    # The others draw samples on each rank, or take a mean or a baseline within its batch.
    is_split_free = make in (_reward, _llava)
    expected = _train(make, paths, tmp_path / "plain", False) if is_split_free else on_ranks("plain", False)
    assert all(value > 1e-3 for (_, key), value in expected.log.items() if key == "grad_norm")
    assert_same(on_ranks("first", True), expected)
    if make is _gkd:
        # It draws a step's samples before Trainer restores the generators, under DDP too.
        expected = on_ranks("plain again", False, str(tmp_path / "plain" / "checkpoint-2"))
    assert_same(on_ranks("second", True, str(tmp_path / "first" / "checkpoint-2")), expected)
    assert not (tmp_path / "second" / "checkpoint-2").exists()
