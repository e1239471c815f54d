"""A program written against a release keeps working."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hyper_parallel.train.config.load import load_config
from tests.promises import surface
from tests.promises.examples import versions_of
from tests.train.runs import ROOT

_SURFACES = sorted(Path(__file__).with_name("surfaces").glob("*.json"))
# Unless it is given, it now grows to overlap the largest matrices.
_DEFAULTS_THAT_KEEP_RESULTS = {"optimizer.pipeline.memory_budget_bytes"}
# This default names the newest version. test_stored.py shows that state in an earlier one goes on in it.
_NEWEST_GROUPS = "hyper_parallel.optim.muon_param_groups", "version"


@pytest.fixture(scope="module")
def today():
    return surface.describe()


@pytest.fixture(params=_SURFACES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def test_nothing_is_gone(released, today):
    assert [key for part, entries in released.items() for key in entries if key not in today[part]] == []


def test_every_call_still_binds_and_means_the_same(released, today):
    for name, before in released["names"].items():
        now = today["names"][name]
        for kind in ("choices", "errors"):
            assert set(before.get(kind, ())) <= set(now.get(kind, ())), name
        assert set(now.get("abstract", ())) <= set(before.get("abstract", ())), f"backends lack it: {name}"
        if "arguments" not in before:
            continue
        positional = [argument for argument in before["arguments"] if "POSITIONAL" in argument[1]]
        assert [a[:2] for a in now["arguments"][: len(positional)]] == [a[:2] for a in positional], name
        old, new = ({key: default for key, _, default in each["arguments"]} for each in (before, now))
        assert old.keys() <= new.keys(), name
        kept = {key: default for key, default in old.items() if (name, key) != _NEWEST_GROUPS}
        assert all(new[key] == default for key, default in kept.items() if default != "required"), name
        assert all(old.get(key) == default for key, default in new.items() if default == "required"), name


def test_flags_keep_their_values_and_no_new_one_is_required(released, today):
    for flag, now in today["flags"].items():
        before = released["flags"].get(flag, now | {"required": False})
        assert set(before["choices"]) <= set(now["choices"]) and now["required"] <= before["required"], flag
        assert (now["nargs"], now["default"]) == (before["nargs"], before["default"]), flag


def test_yaml_keys_keep_their_defaults_and_choices(released, tmp_path):
    def value_of(key, *overrides):
        # A section that is off by default has its defaults once it is on.
        switches = {"model.lora": "model: {lora: {}}", "optimizer.dion2": "optimizer: {dion2: {}}"}
        (file := tmp_path / "c.yaml").write_text(switches.get(key.rpartition(".")[0], "seed: 0"))
        values = load_config(file, overrides).model_dump(mode="json")
        for part in key.split("."):
            values = values[part]
        return values

    for key, before in released["yaml"].items():
        typed = f"{key}={json.dumps(before['default'])}".replace('"', "")
        assert value_of(key, typed) == value_of(key) or key in _DEFAULTS_THAT_KEEP_RESULTS, key
        for choice in before["choices"]:
            assert value_of(key, f"{key}={choice}") == choice


def test_plans_json_keeps_its_version_and_types(released, today):
    # Each release gave a number or null here, and the record has only the one that its job got.
    either = "ranking.advice.world_size_that_fits"
    assert today["plan"][either] in ("number", "NoneType")
    assert released["plan"].items() <= (today["plan"] | {either: released["plan"][either]}).items()


def test_the_first_releases_configs_load(unpack):
    configs = list(unpack("3e864bd_programs").glob("configs/*.yaml"))
    assert len(configs) == 5 and all(load_config(config).train.steps for config in configs)


def _python(*words, cwd):
    paths = {"PYTHONPATH": os.pathsep.join(map(str, (cwd, ROOT, ROOT / "platforms")))}
    command = [sys.executable, "-m", *words]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | paths, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _torchrun(source, folder, *words):
    (folder / "program.py").write_text(source)
    return _python(
        "torch.distributed.run", "--standalone", "--nproc-per-node=2", "program.py", *words, cwd=folder
    )


@pytest.mark.slow
@versions_of("examples/from_fsdp2.py")
def test_the_fsdp2_example_gives_the_same_losses(source, tmp_path):
    output = _torchrun(source, tmp_path)
    theirs, ours = ([*map(float, pair)] for pair in re.findall(r"loss (\S+) to (\S+)", output))
    assert ours == pytest.approx(theirs, abs=2e-6)


@pytest.mark.slow
@versions_of("examples/training_loop.py")
def test_the_training_loop_example_learns(source, tmp_path):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", _torchrun(source, tmp_path))]
    assert losses[0] > 5 and losses[-1] < 3


@pytest.mark.slow
@versions_of("examples/hugging_face_trainer.py")
def test_the_trainer_example_learns(source, tmp_path):
    from transformers import AutoModelForCausalLM

    output = _torchrun(source, tmp_path, "saved")
    losses = [float(loss) for loss in re.findall(r"'eval_loss': '?([\d.]+)", output)]
    assert losses[0] > 5 and losses[-1] < 3
    text = torch.tensor([list(b"the value of the expression is")])
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "saved")(text, labels=text).loss < 3


@pytest.mark.slow
@versions_of("examples/new_backend/hyper_parallel_toy.py")
def test_the_toy_backend_passes_todays_check(source, tmp_path):
    (tmp_path / "hyper_parallel_toy.py").write_text(source)
    (info := tmp_path / "toy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hyper_parallel.platforms]\ntoy = hyper_parallel_toy:ToyPlatform")
    output = _python("hyper_parallel", "check", "--platform=toy", "--nproc=2", "--json", cwd=tmp_path)
    assert (json.loads(output)["ok"], json.loads(output)["platform"]) == (True, "toy")
