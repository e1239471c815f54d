"""The commands of docs/pretraining.md, on the shipped configs made small."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
import yaml

from hyper_parallel.train.checkpoint.tensors import TensorReader
from tests.train.runs import ROOT, TEXT
from tests.train.token_files import write_megatron

STEPS, SEQUENCES = 2000, 64
"""So many of the configs' steps, and of their sequences in a batch, become one."""


def scaled(value, by=1):
    if isinstance(value, dict):
        return {step // STEPS: scaled(each, by) for step, each in value.items()}
    return value // by


def made_small(config):
    config["model"] |= {
        "tokenizer": "bytes",
        "dim": 32,
        "layers": 2,
        "heads": 4,
        "kv_heads": 2,
        "ffn_dim": 64,
    }
    config["data"]["seq_len"], config["train"]["micro_batch_size"] = 32, 1
    config["train"]["global_batch_size"] = scaled(config["train"]["global_batch_size"], SEQUENCES)
    for source in config["data"]["mix"]:
        source["weight"] = scaled(source["weight"])
    for section in config.values():
        for key in {"steps", "warmup_steps", "every", "keep_every"} & set(section):
            section[key] //= STEPS
    return config | {"sample": {"tokens": 0}}


@pytest.mark.slow
def test_two_stages_from_megatron_files_to_an_averaged_export(tmp_path):
    from transformers import AutoModelForCausalLM

    for folder in ("configs", "tokens"):
        (tmp_path / folder).mkdir()
    for file in ROOT.glob("configs/pretrain_stage*.yaml"):
        (tmp_path / "configs" / file.name).write_text(yaml.dump(made_small(yaml.safe_load(file.read_text()))))
    for at, name in enumerate(("web", "code", "math")):
        write_megatron(tmp_path / "tokens" / name, [list(line.encode()) for line in TEXT.splitlines()[at::3]])
    outputs, paths = [], {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "platforms")])}
    page = (ROOT / "docs/pretraining.md").read_text().partition("## A run in two stages")[2]
    for number, command in enumerate(re.findall(r"^hyper-parallel (.*)", page, re.M)):
        # The ranks change from one command to the next, so the run resumes on another mesh.
        command = command.replace("--nproc 8", f"--nproc {1 + (number == 2)}").replace("size 8", "size 2")
        command = re.sub(
            r"\d{4,}", lambda steps: f"{int(steps[0]) // STEPS:0{8 * (len(steps[0]) == 8)}}", command
        )
        arguments = [sys.executable, "-m", "hyper_parallel", *command.split()]
        done = subprocess.run(
            arguments, cwd=tmp_path, env=os.environ | paths, capture_output=True, text=True, timeout=240
        )
        assert done.returncode == 0, done.stderr
        outputs.append(done.stdout)
    _, _, resumed, evaluated, second, _ = outputs

    rows = [json.loads(line) for line in (tmp_path / "runs/stage1/metrics.jsonl").read_text().splitlines()]
    assert [row["tokens"] // 32 for row in rows] == [2, 6, 10, 18, 26, 34, 42, 50, 58, 66]
    assert "Resuming from step 2" in resumed and f"{rows[3]['val_loss']:.4f}"[:-1] in evaluated
    kept = sorted(int(path.name[5:]) for path in tmp_path.glob("runs/stage1/checkpoints/step-*"))
    assert kept == [4, 8, 9, 10]
    assert re.findall(r"(\w+) reads on where", second) == ["web", "code"]

    embeddings = [torch.empty(256, 32) for _ in range(3)]
    for step, embedding in enumerate(embeddings, 2):
        reader = TensorReader(tmp_path / f"runs/stage2/checkpoints/step-{step:08d}")
        reader.load({next(key for key in reader.shapes if re.match("model.*embed", key)): embedding})
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "exported/base").get_input_embeddings().weight
    torch.testing.assert_close(exported.detach(), torch.stack(embeddings).mean(0))
    assert not torch.allclose(embeddings[2], exported)
