"""Compare Muon's rules and AdamW by validation loss, against tokens and against time.

python -m benchmarks.convergence [--plot FILE.png] [data.path=TEXT and other overrides of configs/tiny.yaml]
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from matplotlib.figure import Figure

_CONFIG = Path(__file__).parent.parent / "configs" / "tiny.yaml"
# A rule runs at each learning rate that is listed, or else at plain Muon's best one.
_RULES: dict[str, tuple[list[str], tuple[float, ...]]] = {
    "AdamW": (["name=adamw"], (1e-3, 3e-3, 1e-2)),
    "Muon": ([], (3e-3, 1e-2, 3e-2)),
    "textbook iteration": (["newton_schulz.method=standard"], ()),
    "per head": (["per_head=true"], ()),
    "cautious decay": (["cautious_decay=true"], ()),
    "NorMuon": (["normuon=true"], ()),
    "cubic5": (["ns_coefficients=cubic5"], ()),
    "deepseek_v4": (["ns_coefficients=deepseek_v4", "ns_steps=10"], ()),
    "Dion2": (["dion2=true"], (1e-2, 3e-2, 1e-1)),
    "Dion3": (["dion2=true", "normuon=true"], (3e-3, 1e-2, 3e-2)),
    "Sinkhorn": (["sinkhorn=[embed_tokens.weight,lm_head.weight]"], ()),
}
_PLOTTED = ("AdamW", "Muon", "Dion2", "Dion3", "Sinkhorn")


@dataclass(frozen=True)
class Curve:
    lr: float
    tokens: list[int]
    seconds: list[float]
    """The time spent in training steps so far, without start-up and validation."""
    losses: list[float]


def train(name: str, lr: float, overrides: list[str]) -> Curve:
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"optimizer.{setting}" for setting in (*_RULES[name][0], f"lr={lr}")]
        settings += [f"output_dir={folder}/run", "validation.every=10", "sample.tokens=0", *overrides]
        command = [sys.executable, "-m", "hyper_parallel", "train", str(_CONFIG), "--nproc", "2", *settings]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        rows = [json.loads(line) for line in Path(folder, "run", "metrics.jsonl").read_text().splitlines()]
    before = [0, *(row["tokens"] for row in rows)]
    seconds = accumulate(
        (row["tokens"] - seen) / row["tokens_per_s"] for row, seen in zip(rows, before, strict=False)
    )
    points = [
        (r["tokens"], at, r["val_loss"]) for r, at in zip(rows, seconds, strict=True) if r.get("val_loss")
    ]
    curve = Curve(lr, *map(list, zip(*points, strict=True)))
    print(
        f"{name:18} lr {lr:<6g} loss {curve.losses[-1]:.3f} in {curve.seconds[-1]:.1f} s",
        flush=True,
    )
    return curve


def plot(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    by_tokens, by_time = figure.subplots(1, 2, sharey=True)
    for label, curve in curves.items():
        by_tokens.plot([n / 1e3 for n in curve.tokens], curve.losses, label=f"{label}, lr {curve.lr:g}")
        by_time.plot(curve.seconds, curve.losses)
    by_tokens.set(xlabel="thousands of tokens", ylabel="validation loss (nats per byte)")
    last = [curve.losses[-1] for curve in curves.values()]
    by_tokens.set_ylim(min(last) - 0.03, max(last) + 0.45)
    by_time.set(xlabel="seconds of training")
    by_tokens.legend(frameon=False, fontsize="small")
    for axes in (by_tokens, by_time):
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("convergence.png"))
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    curves: dict[str, Curve] = {}
    for name, (_, rates) in _RULES.items():
        runs = [train(name, lr, arguments.overrides) for lr in rates or [curves["Muon"].lr]]
        curves[name] = min(runs, key=lambda curve: curve.losses[-1])
    plot({name: curves[name] for name in _PLOTTED}, arguments.plot)
    adamw, muon = curves["AdamW"], curves["Muon"]
    reached = next((at for at, loss in enumerate(muon.losses) if loss <= adamw.losses[-1]), None)
    if reached is not None:
        print(
            f"Muon reaches AdamW's last loss in {muon.tokens[reached] / adamw.tokens[-1]:.0%} of the tokens "
            f"and {muon.seconds[reached] / adamw.seconds[-1]:.0%} of the time."
        )


if __name__ == "__main__":
    main()
