"""Four kinds of run on every causal family of transformers, each against plain transformers.

`python -m tests.train.sweep [FAMILY ...]` prints what came of each.
"""

import contextlib
import functools
import io
import json
import re
import sys
import tempfile
import textwrap
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hyper_parallel.train.data.corpus import open_corpus
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.models.build import open_model
from hyper_parallel.train.models.tuning import with_adapters
from hyper_parallel.train.models.weights import fill
from hyper_parallel.train.ranks.job import Job
from hyper_parallel.train.run.trainer import Trainer
from tests.legs import leg_platform
from tests.optim.families import VOCABULARY, model_of, tiny_config
from tests.ranks import cached_mesh, run_ranks
from tests.train.reference import mean_loss, rows_at
from tests.train.runs import Workspace, reusing_meshes

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
KINDS = ("plain", "packed", "context", "lora")
RIGHT = ("right", "masked", "padded", "trimmed")
"""The outcomes of a run that gives plain transformers' results."""
SEQ_LEN, ROWS = 40, (23, 14, 5, 9)
_LIMITS = {
    6: "sliding_window sliding_window_size attention_window_size window_size local_attention",
    8: "attention_chunk_size chunk_size mamba_chunk_size floor_scale index_topk keep_window_size",
    16: "original_max_position_embeddings",
}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [8.0] * 6, "rope_theta": 1e4}
_CHANGES = {
    "kimi_linear": {"linear_head_dim": 8, "linear_num_heads": 4},
    "ernie4_5_moe": {"moe_k": 2},
    "phi3": {"rope_parameters": LONG_ROPE},
    "granitemoehybrid": {"residual_multiplier": 0.22},
}
_RANDOM = re.compile(r".*(drop|jitter|noise).*")
_SETTINGS = (
    f"data.seq_len={SEQ_LEN} data.validation_fraction=0 data.shuffle=false train.global_batch_size=2 "
    "train.micro_batch_size=2 optimizer.name=adamw optimizer.lr=0.02 optimizer.weight_decay=0 "
    "schedule.warmup_steps=0 moe.balance_loss=0"
)


def with_low_limits(config):
    """Windows, chunks and rotary limits lie within a sequence, and nothing is drawn at random.

    An encoder is made a decoder, where its config offers that.
    """
    text = config.get_text_config()
    tables = [vars(text), *(vars(each) for each in vars(text).values() if hasattr(each, "get_text_config"))]
    if getattr(text, "is_decoder", None) is False:
        text.is_decoder = True
    rope = vars(text).get("rope_parameters") or {}
    for table in (*tables, rope, *(each for each in rope.values() if isinstance(each, dict))):
        table |= {key: low for low, keys in _LIMITS.items() for key in keys.split() if table.get(key)}
        table |= {key: 0.0 for key, rate in table.items() if _RANDOM.fullmatch(key) and type(rate) is float}
    return config


@torch.no_grad()
def with_strong_weights(model):
    """With transformers' own, the loss hardly depends on the earlier tokens, and would hide a leak."""
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and weight.dim() > 1 and "bias" not in name:
            weight.normal_(std=0.7 * max(weight.shape[-2:]) ** -0.5)
        elif weight.is_floating_point():
            weight.add_(torch.randn_like(weight), alpha=0.05)
    return model


def write_data(folder):
    """`ids.npy` is cut into whole sequences. The rows of `rows.jsonl` fill two, with padding."""
    draw = functools.partial(np.random.default_rng(0).integers, 3, VOCABULARY - 3)
    np.save(folder / "ids.npy", draw(2 * SEQ_LEN + 1))
    rows = [draw(length + 1).tolist() for length in ROWS]
    lines = (json.dumps({"input_ids": row, "labels": row}) + "\n" for row in rows)
    (folder / "rows.jsonl").write_text("".join(lines))


def _settings(work, family, kind):
    data = work.path / ("rows.jsonl" if kind in ("packed", "context") else "ids.npy")
    more = {"context": ["parallel.context=2"], "lora": ["model.lora.rank=2"]}.get(kind, [])
    return f"model.hf={work.path / family}", f"data.path={data}", *_SETTINGS.split(), *more


def _started(config):
    source, mesh = open_model(config.model), cached_mesh(1, dist.get_world_size(), 1)
    source.check_config(SEQ_LEN)
    corpus = open_corpus(config.data, source.tokenizer, source.vocab_size, 0, print)
    trainer = Trainer(config, source, corpus, Job(leg_platform(), mesh, context=config.parallel.context))
    fill(trainer.model, with_adapters(source.weights(0, None, print), trainer.model, 0), source.name)
    return trainer


def _expected(plain, rows):
    plain.zero_grad()
    loss = mean_loss(lambda tokens: plain(input_ids=tokens, use_cache=False), rows)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in plain.parameters() if p.grad is not None])
    return loss.item(), norm.item()


@torch.no_grad()
def _merged_loss(plain, trainer, rows):
    """The loss of plain transformers, once the trainer's adapters are added to its weights."""
    weights = {name: weight.full_tensor() for name, weight in trainer.model.named_parameters()}
    for name in (name for name in weights if ".lora_A." in name):
        layer = plain.get_submodule(name.partition(".lora_A.")[0])
        change = 2 * weights[name.replace("lora_A", "lora_B")] @ weights[name]
        layer.weight += change if isinstance(layer, torch.nn.Linear) else change.T
    return mean_loss(lambda tokens: plain(input_ids=tokens, use_cache=False), rows).item()


@torch.no_grad()
def _looks_ahead(plain):
    tokens = torch.arange(3, 3 + SEQ_LEN).repeat(2, 1)
    tokens[1, SEQ_LEN // 2 :] += 100
    first, second = (plain(input_ids=row[None], use_cache=False).logits[0, : SEQ_LEN // 2] for row in tokens)
    return not torch.allclose(first, second, atol=1e-4)


def _outcome(work, family, kind, plain, known):
    """`known` has plain transformers' loss and gradient norm for each file of data."""
    config = work.config(*_settings(work, family, kind), ranks=dist.get_world_size())
    try:
        trainer = _started(config)
    except ConfigError as error:
        assert "is not causal" not in str(error) or plain is None or _looks_ahead(plain), error
        return f"refused: {error}"
    rows, data = rows_at(trainer.corpus, 0, 2), Path(config.data.path).name
    if data not in known:
        known[data] = _expected(plain, rows)
    step, (loss, norm) = trainer.step(), known[data]
    checks = [(step.loss, loss, 1e-5)]
    if kind == "lora":
        merged = _merged_loss(plain, trainer, rows)
        assert abs(merged - loss) > 1e-3, "the adapters have learnt nothing"
        checks.append((trainer.step().loss, merged, 1e-5))
    else:
        checks.append((step.grad_norm, norm, 1e-4))
    if any(not abs(found - right) <= bound * right for found, right, bound in checks):
        return f"wrong: {checks}"
    abilities = trainer.abilities
    if trainer.trims or trainer.unpacks:
        return (
            f"trimmed: {abilities.padding_obstacle}"
            if trainer.trims
            else f"padded: {abilities.packing_obstacle}"
        )
    return f"masked: {abilities.attention_obstacle}" if abilities.attention_obstacle else "right"


@contextlib.contextmanager
def _quietly():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(), reusing_meshes():
        warnings.simplefilter("ignore")
        yield


def _run_alone(work, families):
    """Returns the outcomes, and plain transformers' figures, of each family that runs at a tiny size."""
    outcomes, figures = {}, {}
    with _quietly():
        for family in families:
            try:
                config = with_low_limits(tiny_config(family, **_CHANGES.get(family, {})))
                plain = with_strong_weights(model_of(config))
                plain(input_ids=torch.arange(3, 3 + SEQ_LEN)[None], use_cache=False).logits.sum().backward()
                plain.save_pretrained(work.path / family)
                config.save_pretrained(work.path / family)  # Some models keep only its part for text.
            except Exception:
                continue
            outcomes[family], figures[family] = {}, {}
            for kind in ("plain", "packed", "lora"):
                try:
                    outcomes[family][kind] = _outcome(work, family, kind, plain, figures[family])
                except Exception:
                    outcomes[family][kind] = f"traceback: {traceback.format_exc(-4)}"
    return outcomes, figures


def _run_split(work, figures):
    """An exception ends the sweep, since the other rank may be waiting."""
    with _quietly():
        return {family: _outcome(work, family, "context", None, known) for family, known in figures.items()}


def sweep(work, families=FAMILIES, timeout=500):
    """Each outcome starts with right, masked, padded, trimmed, refused, wrong or traceback."""
    write_data(work.path)
    with ThreadPoolExecutor() as threads:
        run = functools.partial(run_ranks, 1, _run_alone, work, timeout=timeout, fresh=True)
        halves = [result for (result,) in threads.map(run, (families[::2], families[1::2]))]
    outcomes, figures = (first | second for first, second in zip(*halves, strict=True))
    split, _ = run_ranks(2, _run_split, work, figures, timeout=timeout, fresh=True)
    return {family: outcomes[family] | {"context": split[family]} for family in sorted(outcomes)}


def report(outcomes):
    """The counts and the refused names, as the manual has them."""

    def families(kind, *words):
        return [name for name, found in outcomes.items() if found[kind].partition(":")[0] in words]

    lines = ["| run | right | of those, padded | trimmed | refused |", "|---|---:|---:|---:|---:|"]
    for kind in KINDS:
        counts = (len(families(kind, *words)) for words in (RIGHT, ["padded"], ["trimmed"], ["refused"]))
        lines.append(f"| {kind} | {' | '.join(map(str, counts))} |")
    always = families("plain", "refused")
    unsplit = [name for name in families("context", "refused") if name not in always]
    lists = {
        "Always refused, since they are not causal": always,
        "Padded in place of packing": families("packed", "padded"),
        "Trimmed": families("packed", "trimmed"),
        "Refused with `parallel.context`": unsplit,
        "Not swept, since they do not run at a tiny size": sorted({*FAMILIES} - {*outcomes}),
    }
    paragraphs = (f"- {title}: {', '.join(names)}." for title, names in lists.items())
    wrap = functools.partial(textwrap.fill, width=125, subsequent_indent="  ", break_on_hyphens=False)
    return "\n".join([*lines, "", *map(wrap, paragraphs)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(sweep(Workspace(Path(folder)), sys.argv[1:] or FAMILIES), indent=1))
