import json
import shlex

import pytest
import torch.distributed as dist


@pytest.fixture
def plan(capsys):
    """Run the command with a line of words, and return its text, or its report under `--json`."""
    # This file must load where the trainer's packages are not installed.
    from hyper_parallel.cli import main

    def run(config, words):
        code = main(["plan", str(config), *shlex.split(words)])
        output = capsys.readouterr()
        assert code == 0, output.err
        assert not dist.is_initialized()
        return json.loads(output.out) if "--json" in words else output.out

    return run
