"""What `tests.promises.record` kept of a release opens today, and goes on with that release's losses."""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hyper_parallel.cli import main
from hyper_parallel.train.config.load import load_config
from tests.promises import record, surface
from tests.ranks import run_ranks

_ARCHIVES = Path(__file__).with_name("releases")
_RELEASES = sorted(path.name[:7] for path in _ARCHIVES.glob("???????.tar.gz"))


@pytest.fixture(params=_RELEASES)
def old(request, unpack):
    return unpack(request.param)


def _go_on(work, old, name, ranks):
    """Give the run's command again, now that its files have moved to `old`."""
    work.file.write_text((old / name / "config.yaml").read_text().replace(record.MOVED, str(old)))
    shown = work.train(
        f"data.path={load_config(work.file).data.path or ''}", name=f"old/{name}/run", ranks=ranks
    )
    unbroken = [json.loads(line) for line in (old / name / "unbroken.jsonl").read_text().splitlines()]
    for key in ("step", "tokens", "lr", "loss", "val_loss", "grad_norm"):
        expected = [row[key] for row in unbroken if key in row]
        assert work.column(key, f"old/{name}/run") == pytest.approx(expected, abs=2e-5), key
    return shown


def _runs_with(file):
    """Parametrise a test by `release` and `name`: each stored run that has `file`."""
    found = []
    for release in _RELEASES:
        with tarfile.open(_ARCHIVES / f"{release}.tar.gz") as archive:
            found += [
                (release, path.parent.name) for path in map(Path, archive.getnames()) if path.name == file
            ]
    return pytest.mark.parametrize(("release", "name"), found)


@_runs_with("unbroken.jsonl")
def test_a_killed_run_goes_on(work, unpack, release, name):
    old = unpack(release)
    assert load_config(old / name / "run/resolved_config.yaml").train.steps == 5
    assert "Resuming from step 2" in _go_on(work, old, name, ranks=record.RUNS[name][0])


def test_a_new_stage_reads_on_where_its_run_stopped(work, old):
    work.file.write_text((old / "replicas/config.yaml").read_text().replace(record.MOVED, str(old)))
    stage = f"checkpoint.init_from={old}/replicas/run", "data.path=", "parallel.replicate=1", "train.steps=1"
    assert work.train(*stage).count("reads on where") == 2
    third = json.loads((old / "replicas/unbroken.jsonl").read_text().splitlines()[2])
    assert work.column("loss") == pytest.approx([third["loss"]], abs=2e-5)


@_runs_with("exported.safetensors")
def test_a_checkpoint_exports_the_weights_that_it_did(unpack, release, name):
    old = unpack(release)
    assert main(["export", str(old / name / "run"), str(old / "export")]) == 0
    exported = load_file(old / "export/model.safetensors")
    torch.testing.assert_close(exported, load_file(old / name / "exported.safetensors"), atol=1e-6, rtol=0)


def test_its_configs_load(old):
    configs = list(old.glob("configs/*.yaml"))
    assert len(configs) >= 8 and all(load_config(config).version == 1 for config in configs)


def test_a_reader_of_its_plan_finds_the_same_keys_and_model(old, capsys, monkeypatch):
    monkeypatch.chdir(old)
    assert main(["plan", *record.PLAN]) == 0
    before, now = json.loads((old / "plan.json").read_text()), json.loads(capsys.readouterr().out)
    assert surface.types_of(before).items() <= surface.types_of(now).items()
    assert all(now[key] == before[key] for key in ("format_version", "parameter_count"))


def _resume_the_trainer(folder):
    from tests.promises import trainer_script

    trainer_script.train(folder)


@pytest.mark.slow
def test_a_checkpoint_of_sharded_trainer_goes_on(old):
    def losses(state):
        return [row["loss"] for row in json.loads(state.read_text())["log_history"]]

    folder = old / "trainer"
    saved = (folder / "checkpoint-2/optimizer.pt").stat().st_mtime_ns
    run_ranks(2, _resume_the_trainer, folder, fresh=True)
    # A run that began again from the start would give the same losses, but would save step 2 again.
    assert saved == (folder / "checkpoint-2/optimizer.pt").stat().st_mtime_ns
    unbroken = losses(folder / "unbroken.json")
    assert losses(folder / "checkpoint-4/trainer_state.json") == pytest.approx(unbroken, abs=2e-4)
    assert len(unbroken) == 4
