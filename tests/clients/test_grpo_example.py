"""examples/grpo.py, as a user runs it."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
import transformers

from tests.clients.trainer_runs import saved_tensors
from tests.train.tiny_hf import tiny_model, tiny_tokenizer


def _start(model, folder):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command, root = [*torchrun, "examples/grpo.py", model, folder], Path(__file__).parents[2]
    return subprocess.Popen(command, cwd=root)


def _kill(job):
    # torchrun gives each rank a process group of its own.
    for process in psutil.Process(job.pid).children(recursive=True) if job.poll() is None else ():
        os.kill(process.pid, signal.SIGKILL)
    job.kill()
    job.wait()


def _share_of_lower_case(folder):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder), tiny_tokenizer()
    prompts = tokenizer(["What comes after 7?"] * 256, return_tensors="pt").input_ids
    torch.manual_seed(0)
    answers = model.generate(prompts, max_new_tokens=8, do_sample=True, top_k=0)[:, prompts.shape[1] :]
    text = "".join(tokenizer.batch_decode(answers, skip_special_tokens=True))
    return sum(map(str.islower, text)) / len(text)


def test_it_is_killed_resumes_and_saves_a_model_that_has_learnt(tmp_path):
    # With the usual small weights, the frozen head could give only nearly equal logits.
    tiny_model("qwen3", initializer_range=0.3).save_pretrained(base := tmp_path / "base")
    tiny_tokenizer().save_pretrained(base)
    first = tmp_path / "checkpoint-5" / "trainer_state.json"
    job, deadline = _start(base, tmp_path), time.monotonic() + 240
    try:
        while not (tmp_path / "checkpoint-10").exists():
            assert job.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        _kill(job)
        written = first.stat().st_mtime_ns
        assert not (tmp_path / "model").exists()
        job = _start(base, tmp_path)
        assert job.wait(240) == 0
    finally:
        _kill(job)
    assert first.stat().st_mtime_ns == written, "the run began again"
    history = json.loads((tmp_path / "checkpoint-20" / "trainer_state.json").read_text())["log_history"]
    assert [line["step"] for line in history] == [5, 10, 15, 20]
    assert saved_tensors(tmp_path / "model").keys() == saved_tensors(base).keys()
    assert _share_of_lower_case(tmp_path / "model") > _share_of_lower_case(base) + 0.05
