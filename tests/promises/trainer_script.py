"""Trains under `sharded_trainer` for four steps, or goes on from the last checkpoint in the folder."""

import sys
from pathlib import Path

import torch
import transformers

from hyper_parallel.integrations import sharded_trainer


def train(folder):
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(96).view(16, 6).square() % 13]
    steps = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 2}
    args = transformers.TrainingArguments(str(folder), use_cpu=True, learning_rate=0.05, **steps)
    trainer = sharded_trainer(transformers.Trainer)(model, args=args, train_dataset=rows)
    trainer.train(resume_from_checkpoint=any(Path(folder).glob("checkpoint-*")))


if __name__ == "__main__":
    train(sys.argv[1])
