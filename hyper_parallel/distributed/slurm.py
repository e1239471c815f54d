"""Turning Slurm's environment variables into torchrun's, so that the tasks of `srun` form one job."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

# These lie below the ephemeral ports that Linux hands out.
_PORTS = range(20_000, 30_000)


def adopt_slurm_task() -> None:
    """Set the variables that torchrun would, if `srun` started this process among others."""
    if "RANK" not in os.environ:
        for name, value in torchrun_variables(os.environ).items():
            os.environ.setdefault(name, value)


def torchrun_variables(slurm: Mapping[str, str]) -> dict[str, str]:
    """Return torchrun's variables for this Slurm task, or {} if it runs alone."""

    def of_step(name: str, of_job: str, default: str) -> str:
        return slurm.get(f"SLURM_STEP_{name}") or slurm.get(f"SLURM_{of_job}") or default

    tasks = of_step("NUM_TASKS", "NTASKS", "1")
    # A batch script and an interactive shell are given a task's variables too, but run alone.
    is_batch_script = slurm.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in slurm
    if "SLURM_PROCID" not in slurm or tasks == "1" or is_batch_script or "SLURM_PTY_PORT" in slurm:
        return {}
    by_host = _tasks_by_host(of_step("TASKS_PER_NODE", "TASKS_PER_NODE", tasks))
    hosts = of_step("NODELIST", "JOB_NODELIST", "localhost")
    step = 64 * int(slurm.get("SLURM_JOB_ID", 0)) + int(slurm.get("SLURM_STEP_ID", 0))
    return {
        "RANK": slurm["SLURM_PROCID"],
        "LOCAL_RANK": slurm.get("SLURM_LOCALID", "0"),
        "WORLD_SIZE": tasks,
        "LOCAL_WORLD_SIZE": str(by_host[int(slurm.get("SLURM_NODEID", 0)) % len(by_host)]),
        "MASTER_ADDR": _first_host(hosts) if re.search(r"[,\[]", hosts) else "127.0.0.1",
        "MASTER_PORT": str(_PORTS[step % len(_PORTS)]),
    }


def _tasks_by_host(counts: str) -> list[int]:
    """Expand Slurm's counts of tasks: `8(x2),4` gives [8, 8, 4]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, hosts in runs for _ in range(int(hosts or 1))]


def _first_host(hosts: str) -> str:
    """Return the first name in a Slurm host list: `gpu[07-09,12],big1` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]
