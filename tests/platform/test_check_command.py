import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.legs import leg_platform

_ROOT = Path(__file__).parents[2]


def check(*words, folder, launcher=()):
    """In `folder`, which may hold plug-ins."""
    path = os.pathsep.join(
        map(str, [folder, _ROOT, _ROOT / "platforms", os.environ.get("PYTHONPATH", folder)])
    )
    return subprocess.run(
        [sys.executable, *launcher, "-m", "hyper_parallel", "check", *words],
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=300,
    )


def install(folder, name, version, source, entry_points=""):
    """A package of one module, as pip would leave it."""
    (folder / f"{name}.py").write_text(source)
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)


@pytest.mark.every_platform
def test_it_passes_on_two_ranks(tmp_path):
    done = check("--nproc", "2", folder=tmp_path)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    for words in (f"platform {leg_platform().name}: 2 rank(s)", "ok      HSDP", "ok      Muon", "GB/s"):
        assert words in done.stdout
    assert done.stdout.count("checks passed") == 1
    report = json.loads((tmp_path / "hyper-parallel-check.json").read_text())
    assert report["ok"] and report["versions"]["torch"] == torch.__version__
    for topic in ("offload", "checkpoint", "coalesced"):
        assert any(topic in outcome["name"] for outcome in report["checks"])
    assert report["speed"]["seconds"] > 0 and report["speed"]["fsdp2_seconds"] > 0
    assert "attention: " in done.stdout.partition("optional kernels")[2]
    if leg_platform().name == "cpu":
        assert "HYPER_PARALLEL_CPU_KERNEL=" in report["kernels"][-1]["advice"]


@pytest.mark.slow
def test_json_under_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
    done = check("--json", "--report=r.json", launcher=torchrun, folder=tmp_path)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report == json.loads((tmp_path / "r.json").read_text())
    assert report["ok"] and report["world_size"] == len(report["ranks"]) == 4
    assert any("2 x 2 mesh" in outcome["name"] for outcome in report["checks"])
    assert len(report["bandwidth"]) == 4 and all(row["bus_gb_per_s"] > 0 for row in report["bandwidth"])


_WRONG_ON_LARGE_BUFFERS = """
from hyper_parallel.platform import Collectives, Handle
from hyper_parallel_cpu import CpuPlatform

class Wrong(Collectives):
    def start_reduce_scatter(self, output, input, group):
        super().start_reduce_scatter(output, input, group).wait()
        if output.numel() > 100 and group.rank() == 1:
            output.mul_(1.02)
        return Handle(lambda: None)

class Faulty(CpuPlatform):
    name, auto_priority = "faulty", None
    collectives = Wrong(CpuPlatform().capabilities.wire_dtypes)
"""


def test_gradients_that_are_slightly_wrong_on_one_rank_fail_it(tmp_path):
    install(
        tmp_path, "faulty", "1", _WRONG_ON_LARGE_BUFFERS, "[hyper_parallel.platforms]\nfaulty = faulty:Faulty"
    )
    done = check("--platform", "faulty", "--nproc", "2", folder=tmp_path)
    assert (done.returncode, done.stderr) == (1, "")
    # One level and two.
    assert done.stdout.count("FAILED  HSDP") == 2 and "ok      Muon" in done.stdout and "2 of" in done.stdout
    assert not json.loads((tmp_path / "hyper-parallel-check.json").read_text())["ok"]


@pytest.mark.parametrize(("matches_torch", "advice"), [(True, "set_env.sh"), (False, "does not match torch")])
def test_a_torch_npu_that_breaks_import_torch_gets_advice(tmp_path, matches_torch, advice):
    version = torch.__version__.partition("+")[0] if matches_torch else "2.1.0"
    source = "raise ImportError('libhccl.so: cannot open shared object file')"
    install(tmp_path, "torch_npu", version, source, "[torch.backends]\ntorch_npu = torch_npu:_autoload")
    done = check("--platform", "npu", "--nproc", "2", "--json", folder=tmp_path)
    assert done.returncode == 1
    assert advice in done.stderr and "Traceback" not in done.stderr and len(done.stderr.splitlines()) < 8
    report = json.loads(done.stdout)
    assert not report["ok"] and advice in report["error"]
