"""transformers' Trainer with HSDP and Muon. It needs transformers and accelerate, and downloads nothing.

torchrun --standalone --nproc-per-node 2 examples/hugging_face_trainer.py [OUTPUT_DIR]
"""

import sys
from pydoc_data.topics import topics

from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

from hyper_parallel import get_platform
from hyper_parallel.integrations import sharded_trainer

CONTEXT = 32

args = TrainingArguments(
    output_dir=sys.argv[1] if len(sys.argv) > 1 else "runs/trainer",
    use_cpu=get_platform().device.type == "cpu",
    max_steps=40,
    per_device_train_batch_size=8,
    per_device_eval_batch_size=32,
    learning_rate=1e-2,
    logging_steps=10,
    save_steps=20,
    eval_strategy="steps",
    eval_steps=20,
    eval_on_start=True,
    disable_tqdm=True,
)

text = list("".join(topics.values()).encode())
windows = [text[start : start + CONTEXT] for start in range(0, len(text) - CONTEXT, CONTEXT)]
rows = [{"input_ids": window, "labels": window} for window in windows]

set_seed(args.seed)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))

trainer = sharded_trainer(Trainer)(model, args=args, train_dataset=rows[64:], eval_dataset=rows[:64])
trainer.train()
trainer.save_model()
trainer.end()
