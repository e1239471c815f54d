"""The manual is true: its examples run, its links lead somewhere, and its reference is the code's."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests import api_reference
from tests.hsdp.reference import (
    Net,
    assert_same_grads,
    assert_same_weights,
    backward_reference,
    batch,
    mesh_of,
    pair,
    shard_blocks,
)
from tests.ranks import run_ranks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def _python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def _readme_example():
    class Model(Net):
        layers = property(lambda self: self.blocks)

        def forward(self, x):
            return super().forward(x).square().mean()

    model, untrained = pair(Model)
    code, _ = _python_blocks("README.md")
    exec(code, {"model": model, "batches": [batch()] * 20})
    assert isinstance(model.head.weight, torch.distributed.tensor.DTensor)
    assert model(batch()) < 0.8 * untrained(batch())


def test_the_readmes_library_example_trains():
    run_ranks(2, _readme_example, fresh=True)


def _readme_trainer(folder):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model, tokens = LlamaForCausalLM(LlamaConfig(vocab_size=8, **sizes)), torch.arange(8)
    args = TrainingArguments(folder, use_cpu=True, learning_rate=0.05, max_steps=10, save_strategy="no")
    data = [{"input_ids": tokens, "labels": tokens}] * 16
    exec(_python_blocks("README.md")[1], {"Trainer": Trainer, "model": model, "args": args, "data": data})
    assert isinstance(model.lm_head.weight, torch.distributed.tensor.DTensor)
    assert model(tokens[None], labels=tokens[None]).loss < 1


@pytest.mark.slow
def test_the_readmes_trainer_example_trains(tmp_path):
    run_ranks(2, _readme_trainer, str(tmp_path), fresh=True)


@pytest.mark.slow
def test_the_readmes_commands_run(tmp_path):
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    commands = re.findall(r"^hyper-parallel ([^#\n]*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert [command.split()[0] for command in commands] == ["check", "plan", "train", "export"]
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "platforms")])}
    for command in commands:
        shorter = ["train.steps=2", "sample.tokens=1"] if command.startswith("train") else []
        arguments = [sys.executable, "-m", "hyper_parallel", *command.split(), *shorter]
        subprocess.run(arguments, cwd=tmp_path, env=os.environ | paths, check=True, timeout=240)
    assert list((tmp_path / "exported" / "demo").glob("*.safetensors"))


def _state_example():
    from hyper_parallel.hsdp import HSDPState

    module, reference = pair(lambda: nn.Linear(10, 3))
    _, code = _python_blocks("docs/hsdp.md")
    exec(code, {"HSDPState": HSDPState, "module": module, "mesh": mesh_of((2,)), "batch": batch(0)})
    backward_reference(reference, 0, lambda model, x, rank: model(x).sum())
    assert_same_grads(module, reference)


def _whole_weights_example(folder):
    import safetensors.torch

    (model, reference), sent = pair(), {}
    saved = {name: 2 * tensor for name, tensor in reference.state_dict().items()}
    (folder := folder / str(torch.distributed.get_rank())).mkdir()
    safetensors.torch.save_file(saved, folder / "model.safetensors")
    code = _python_blocks("docs/hsdp.md")[0].replace("model.safetensors", f"{folder}/model.safetensors")
    shard_blocks(model, mesh_of((2,)))
    exec(code, {"model": model, "send": sent.__setitem__, "torch": torch, "safetensors": safetensors})
    reference.load_state_dict(saved)
    assert_same_weights(model, reference)
    return list(sent)


def test_the_whole_weights_example_sends_and_loads(tmp_path):
    assert run_ranks(2, _whole_weights_example, tmp_path) == [list(Net().state_dict()), []]


def test_the_hsdp_state_example_gives_the_gradients():
    run_ranks(2, _state_example)


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text() == api_reference.render(), "run: python -m tests.api_reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
