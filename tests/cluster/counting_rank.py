"""A rank on a test host, which trains once for each command line in a JSON list.

It writes the kernel's count of the bytes that its host sent in each step beside the run's folder.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

from benchmarks.harness import barrier
from benchmarks.hosts import bytes_sent
from hyper_parallel.cli import main
from hyper_parallel.train.run.trainer import Trainer


def counted(step):
    def counted_step(trainer):
        barrier()
        before = bytes_sent()
        barrier()
        metrics = step(trainer)
        barrier()
        if os.environ["LOCAL_RANK"] == "0":
            with Path(f"{trainer.config.output_dir} sent by {os.environ['GROUP_RANK']}").open("a") as file:
                print(bytes_sent() - before, file=file)
        barrier()
        return metrics

    return counted_step


if __name__ == "__main__":
    with mock.patch.object(Trainer, "step", counted(Trainer.step)):
        sys.exit(max(map(main, json.loads(sys.argv[1]))))
