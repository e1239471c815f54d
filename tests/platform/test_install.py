"""Installed outside the checkout, with nothing of the checkout on its path, the project trains."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

_ROOT = Path(__file__).parents[2]
_PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
_OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def _run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the files that make the package."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("hyper_parallel", "platforms", "examples/new_backend"):
        shutil.copytree(
            _ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(_ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "--message", "Start"]):
        _run(*git, *words, cwd=folder)
    return folder


def _install(folder, *requirements):
    """A new environment that borrows this one's packages, but not its path to the checkout."""
    venv.create(folder / "env", symlinks=True)
    packages = next((folder / "env").glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = folder / "env/bin/python"
    _run(python, *_PIP, "install", "--ignore-installed", "--no-compile", *_OFFLINE, *requirements, cwd=folder)
    where = "import hyper_parallel_sim as a, hyper_parallel as b; print(a.__file__); print(b.__file__)"
    assert all(
        Path(file).is_relative_to(packages) for file in _run(python, "-c", where, cwd=folder).splitlines()
    )
    return folder / "env/bin/hyper-parallel"


def _assert_trains(command, folder, *words):
    shutil.copy(_ROOT / "configs/tiny.yaml", folder)
    _run(command, "train", "tiny.yaml", "train.steps=3", "output_dir=run", *words, cwd=folder)
    steps = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    assert [step["step"] for step in steps] == [1, 2, 3]
    assert steps[-1]["loss"] < steps[0]["loss"]


def test_a_wheel_and_a_third_partys_backend(source, tmp_path):
    _run(sys.executable, *_PIP, "wheel", *_OFFLINE, "--wheel-dir", tmp_path, source, cwd=tmp_path)
    command = _install(tmp_path, *tmp_path.glob("*.whl"), source / "examples/new_backend")
    report = json.loads(_run(command, "check", "--platform", "toy", "--nproc", "2", "--json", cwd=tmp_path))
    assert report["ok"] and report["platform"] == "toy"
    _assert_trains(command, tmp_path, "--nproc", "2")


def test_a_git_url(source, tmp_path):
    _assert_trains(_install(tmp_path, f"git+{source.as_uri()}"), tmp_path)
