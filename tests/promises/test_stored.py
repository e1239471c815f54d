"""What commits 3e864bd (version 1) and 8f99510 (version 2) stored opens, and goes on as it would have."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from hyper_parallel.optim import MatrixView, Muon, NewtonSchulz, muon_param_groups
from hyper_parallel.train.config.load import load_config
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.export import export
from tests.train.own_models import Misnamed, Unusual


@pytest.fixture
def old(unpack):
    return unpack("3e864bd_groups")


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_run_resumes_and_exports(work, unpack, replicas):
    old = unpack("3e864bd_run")
    assert load_config(old / "run/resolved_config.yaml").model == load_config(old / "config.yaml").model
    export(old / "run", old / "export", None, (said := []).append, check=True)
    assert "loads and runs. It could not be compared" in said[-1]
    assert len(load_file(old / "export/model.safetensors")) == 11
    work.file = old / "config.yaml"
    settings = "train.steps=5", f"data.path={old}/ids.jsonl", f"parallel.replicate={replicas}"
    shown = work.train(*settings, name="old/run", ranks=replicas)
    assert "Resuming from step 2" in shown and ("over the replicas too" in shown) == (replicas > 1)
    # Those of the release that wrote it, had it not stopped.
    unbroken = [2.075987, 2.139163, 2.129647, 2.110058, 2.125488]
    assert work.column("loss", "old/run") == pytest.approx(unbroken, abs=1e-4)


def test_a_run_keeps_its_groups_and_a_new_one_gets_todays(work, old):
    work.file, data = old / "config.yaml", f"data.path={old}/text.txt"
    for steps in (3, 5):
        work.train(f"train.steps={steps}", data, name="old/run", ranks=2)
    unbroken = [7.565848, 6.981724, 6.577971, 6.320176, 6.070447]
    assert work.column("loss", "old/run") == pytest.approx(unbroken, abs=2e-5)

    shutil.rmtree(old / "run/checkpoints")
    work.train(data, name="old/run")
    first, second = work.column("loss", "old/run")
    assert first == pytest.approx(unbroken[0], abs=2e-5) and abs(second - unbroken[1]) > 1e-3
    assert json.loads((old / "run/run.json").read_text()) == {"hyper_parallel_run": 4}


def test_an_optimizers_state_brings_its_groups_along(old):
    saved, model = torch.load(old / "library.pt"), Unusual()
    model.load_state_dict(saved["model"])
    state = saved["optimizer"]
    for _ in range(2):
        optimizer = Muon(muon_param_groups(model), newton_schulz=NewtonSchulz(dtype=torch.float32))
        assert optimizer.param_groups[0]["view"] == MatrixView(split=(6, 6), transposed=True)
        optimizer.load_state_dict(state)
        model(torch.arange(24).view(2, 12)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        state = optimizer.state_dict()
    torch.testing.assert_close(model.blocks.state_dict(), saved["two steps later"], atol=1e-5, rtol=0)


def test_a_run_of_version_2_keeps_its_groups_and_a_new_one_gets_todays(work, unpack):
    old = unpack("8f99510_groups")
    work.file, data = old / "config.yaml", f"data.path={old}/text.txt"
    for steps in (3, 5):
        work.train(f"train.steps={steps}", data, name="old/run", ranks=2)
    unbroken = [5.602174, 5.587631, 5.56185, 5.54537, 5.501798]
    assert work.column("loss", "old/run") == pytest.approx(unbroken, abs=2e-5)

    shutil.rmtree(old / "run/checkpoints")
    for steps in (1, 2):
        work.train(f"train.steps={steps}", data, name="old/run")
    first, second = work.column("loss", "old/run")
    assert first == pytest.approx(unbroken[0], abs=2e-5) and abs(second - unbroken[1]) > 1e-3


def test_state_of_version_2_brings_its_groups_along(unpack):
    saved, model = torch.load(unpack("8f99510_groups") / "library.pt"), Misnamed()
    model.load_state_dict(saved["model"])
    state = saved["optimizer"]
    for _ in range(2):
        optimizer = Muon(muon_param_groups(model), newton_schulz=NewtonSchulz(dtype=torch.float32))
        assert optimizer.param_groups[0]["param_names"] == ["blocks.0.weight", "blocks.1.weight"]
        optimizer.load_state_dict(state)
        model(torch.arange(24).view(2, 12)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        state = optimizer.state_dict()
    torch.testing.assert_close(model.state_dict(), saved["two steps later"], atol=1e-5, rtol=0)


def test_a_state_that_does_not_load_leaves_todays_groups(old):
    state, model = torch.load(old / "library.pt")["optimizer"], Unusual()
    optimizer = Muon(muon_param_groups(model))
    before = optimizer.state_dict()["param_groups"]
    state["state"][0]["momentum_buffer"] = torch.zeros(3)
    with pytest.raises(ValueError, match="was saved"):
        optimizer.load_state_dict(state)
    assert optimizer.state_dict()["param_groups"] == before


def test_a_run_on_chats_keeps_its_files_masks_packing_and_date_without_its_cache(work, unpack):
    old = unpack("3e864bd_chats")
    work.file, settings = old / "config.yaml", [f"data.path={old}/data", f"model.tokenizer={old}/tokenizer"]
    assert "Resuming from step 2" in work.train(*settings, "train.steps=5", name="old/run", ranks=2)
    unbroken = [5.771547, 5.73783, 5.647629, 5.606649, 5.250413]
    assert work.column("loss", "old/run") == pytest.approx(unbroken, abs=2e-5)
    assert work.column("val_loss", "old/run")[-1] == pytest.approx(4.97816, abs=2e-5)
    with pytest.raises(TrainError, match="does not render `tools`"):
        work.train(*settings, name="new")
