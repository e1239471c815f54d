"""TRL's GRPO with LoRA, HSDP and Muon: a model learns to answer in lower case. It needs trl and peft.

torchrun --standalone --nproc-per-node 2 examples/grpo.py MODEL [OUTPUT_DIR]

MODEL is a folder or a name on the Hub. Start the same command again to go on from the last checkpoint.
"""

import sys
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from hyper_parallel import get_platform
from hyper_parallel.integrations import sharded_trainer

name, folder = sys.argv[1], Path(sys.argv[2] if len(sys.argv) > 2 else "runs/grpo")


def reward(completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.islower, text)) / max(len(text), 1) for text in completions]


args = GRPOConfig(
    output_dir=str(folder),
    use_cpu=get_platform().device.type == "cpu",
    bf16=get_platform().device.type != "cpu",
    max_steps=20,
    per_device_train_batch_size=8,
    num_generations=8,
    max_completion_length=8,
    learning_rate=1e-2,
    logging_steps=5,
    save_steps=5,
    disable_tqdm=True,
)
trainer = sharded_trainer(GRPOTrainer)(
    name,
    reward_funcs=reward,
    args=args,
    train_dataset=Dataset.from_list([{"prompt": f"What comes after {number}?"} for number in range(64)]),
    peft_config=LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
)
# Trainer writes its state last, so a checkpoint that a kill has cut short lacks it.
saved = [file.parent for file in folder.glob("checkpoint-*/trainer_state.json")]
last = max(saved, key=lambda path: int(path.name.split("-")[1]), default=None)
trainer.train(resume_from_checkpoint=last and str(last))
trainer.save_model(str(folder / "adapter"))
if trainer.is_world_process_zero():
    merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(name), folder / "adapter")
    merged.merge_and_unload().save_pretrained(folder / "model")
    trainer.processing_class.save_pretrained(folder / "model")
trainer.end()
