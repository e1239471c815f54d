"""Small runs for the trainer's tests, on the pool of ranks."""

import contextlib
import io
import json
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from hyper_parallel.distributed.mesh import make_mesh
from hyper_parallel.platform import interface
from hyper_parallel.train.config.load import load_config
from hyper_parallel.train.data.documents import built_in_text
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.ranks import job
from hyper_parallel.train.run.loop import train
from hyper_parallel.train.watch import monitor
from tests.legs import leg_platform
from tests.ranks import run_ranks

ROOT = Path(__file__).parents[2]
TEXT = "".join(built_in_text())[:20_000]
SMALL = """\
model: {dim: 32, layers: 2, heads: 4, kv_heads: 2}
data: {seq_len: 16}
precision: {param: fp32}
optimizer: {lr: 1e-2, newton_schulz: {dtype: fp32}}
schedule: {name: constant, warmup_steps: 2}
train: {steps: 4, global_batch_size: 8}
validation: {every: 2, sequences: 5}
parallel: {timeout: 120}
sample: {tokens: 2}
"""


class Workspace:
    """A folder with a small config, a text and a token cache of its own."""

    def __init__(self, path):
        self.path, self.file = path, path / "small.yaml"
        self.file.write_text(SMALL)
        (path / "text.txt").write_text(TEXT, "utf-8")

    def overrides(self, *more, name="run"):
        here = {"output_dir": name, "data.cache_dir": "cache", "data.path": "text.txt"}
        return [f"{key}={self.path / value}" for key, value in here.items()] + list(more)

    def config(self, *overrides, name="run", ranks=1):
        return load_config(self.file, self.overrides(*overrides, name=name), ranks)

    def train(self, *overrides, name="run", ranks=1, within=contextlib.nullcontext):
        """Returns what the run printed. A `TrainError` must reach every rank, and is raised here."""
        results = run_ranks(ranks, _train, self.file, self.overrides(*overrides, name=name), within)
        errors = {error for _, error in results}
        assert len(errors) == 1, errors
        assert not any(output for output, _ in results[1:])
        if errors != {None}:
            raise TrainError(errors.pop())
        return results[0][0]

    def metrics(self, name="run"):
        return [json.loads(line) for line in (self.path / name / "metrics.jsonl").read_text().splitlines()]

    def column(self, key, name="run"):
        return [row[key] for row in self.metrics(name) if key in row]

    def checkpoints(self, name="run"):
        return sorted(path.name for path in (self.path / name / "checkpoints").iterdir())

    def contents(self, name="run"):
        files = (
            file
            for file in (self.path / name).rglob("*")
            if file.is_file() and not file.name.endswith(".lock")
        )
        return {file: file.read_bytes() for file in files}


_meshes = {}


@contextlib.contextmanager
def reusing_meshes():
    """Each gloo group has a thread that never rests, so new ones for each run would slow the pool down."""

    def made_once(backend, device_type, axes, timeout):
        if (key := (*axes.items(), timeout)) not in _meshes:
            _meshes[key] = make_mesh(backend, device_type, axes, timeout)
        return _meshes[key]

    with mock.patch.object(interface, "make_mesh", made_once), mock.patch.object(job, "make_mesh", made_once):
        yield


def _train(file, overrides, within):
    # Drawing takes longer than most of these runs.
    undrawn = mock.patch.object(monitor, "as_svg", lambda curves: "<svg/>")
    with contextlib.redirect_stdout(io.StringIO()) as output, undrawn, within(), reusing_meshes():
        try:
            train(load_config(file, overrides, dist.get_world_size()), leg_platform())
        except TrainError as error:
            return output.getvalue(), str(error)
    return output.getvalue(), None
