"""The trainer's first loss is that of TRL's `SFTTrainer` on the same rows."""

import json

import datasets
import pytest
import transformers
import trl

from tests.train.runs import Workspace
from tests.train.tiny_hf import save_tiny_model

# TRL learns what lies within `generation`.
MARKED = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"messages": turns(f"{n}+1?", str(n + 1), "And?", "No" * n)},
        lambda n: {"prompt": turns(f"{n}+1?", "1", "No."), "completion": turns("", str(n + 1))[1:]},
        lambda n: {"prompt": f"{n}+1 is", "completion": f" {n + 1}" * n},
    ],
    ids=["chat", "messages to complete", "text to complete"],
)
def test_the_first_loss_is_trls(tmp_path, row):
    work, rows = Workspace(tmp_path), [row(n) for n in range(1, 7)]
    model = save_tiny_model(tmp_path / "model", "llama", template=MARKED)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = f"data.path={tmp_path / 'rows.jsonl'}", "data.seq_len=64", "data.validation_fraction=0"
    work.train(f"model.hf={model}", *data, "train.steps=", "train.epochs=1", ranks=2)

    arguments = trl.SFTConfig(
        tmp_path / "trl", max_steps=1, use_cpu=True, bf16=False, report_to=[], save_strategy="no"
    )
    arguments.assistant_only_loss = "messages" in rows[0]
    peer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(model),
        arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
    )
    assert work.column("loss") == pytest.approx([peer.train().training_loss], abs=1e-5)
