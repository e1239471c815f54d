"""Measure how evenly the experts are loaded on real text, with and without the balancing loss.

python -m benchmarks.balance [data.path=TEXT and other overrides of configs/tiny_moe.yaml]
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

_ROOT = Path(__file__).parents[1]


def main() -> None:
    for weight in ("0", "null"):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "hyper_parallel", "train", "configs/tiny_moe.yaml", "--nproc=2"]
            settings = [
                f"output_dir={folder}",
                f"moe.balance_loss={weight}",
                "sample.tokens=0",
                *sys.argv[1:],
            ]
            subprocess.run(command + settings, cwd=_ROOT, check=True, stdout=subprocess.DEVNULL)
            rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        imbalance = statistics.mean(row["expert_imbalance"] for row in rows[-20:])
        print(f"balance_loss={weight}: imbalance {imbalance:.2f}, validation loss {rows[-1]['val_loss']:.3f}")


if __name__ == "__main__":
    main()
