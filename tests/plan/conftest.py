import json
import shlex

import pytest
import torch.distributed as dist

from hyper_parallel.cli import main


@pytest.fixture
def plan(capsys):
    """Run the command with a line of words, and return its text, or its report under `--json`."""

    def run(config, words):
        code = main(["plan", str(config), *shlex.split(words)])
        output = capsys.readouterr()
        assert code == 0, output.err
        assert not dist.is_initialized()
        return json.loads(output.out) if "--json" in words else output.out

    return run
