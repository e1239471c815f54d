import codecs
import re

import pytest

from hyper_parallel.train.config.load import dump_config, load_config, schema_fields
from hyper_parallel.train.config.reference import with_reference
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.optimizer.schedule import ScheduleConfig
from hyper_parallel.train.settings.section import Section
from tests.train.runs import ROOT

CLEAN = "seed: 3\ntrain:\n  steps: 7\nsample:\n  prompt: café\n"


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides, ranks=None):
        (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path / "c.yaml", overrides, ranks)

    return load


@pytest.mark.parametrize("steps", ["1_000", "1e3", "1000", "1000.0", "'1000'", "01000", "+1000"])
def test_numbers_as_people_type_them(load, steps):
    config = load(f"optimizer:\n  lr: 1e-4\ntrain:\n  steps: {steps}")
    assert (config.optimizer.lr, config.train.steps) == (1e-4, 1000)


@pytest.mark.parametrize("text", ["off", "no", "010", "1:30", "3.10", "2026-12-25", "1e3", "true"])
def test_text_stays_as_typed(load, text):
    assert load(f"sample:\n  prompt: {text}").sample.prompt == text
    assert load("seed: 0", f"sample.prompt={text}").sample.prompt == text


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\n\n\t\n").encode(),
        CLEAN.replace("\n", " \t\n").encode(),
        CLEAN.rstrip().encode(),
        f"---\n{CLEAN}model:\n---\n".encode(),
        b'{"seed": 3, "train": {"steps": 7}, "sample": {"prompt": "caf\\u00e9"}}',
    ],
)
def test_a_file_however_saved_reads_as_the_clean_one(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("", 1, "empty"),
        ("# only a comment\n", 1, "empty"),
        ("- a\n", 1, "key: value"),
        ("seed: 1\noptimzer:\n  lr: 1", 2, "unknown key `optimzer`. Did you mean `optimizer`?"),
        ("train:\n  step: 1", 2, "Did you mean `train.steps`?"),
        ("train:\n  lr: 1", 2, "Did you mean `optimizer.lr`?"),
        ("train.steps: 1", 1, "indented under `train:`"),
        ("train:\n  steps: 1\n  steps: 2", 3, "`steps` is already on line 2"),
        ("train:\n\tsteps: 1", 2, "Indent with spaces"),
        ("train:\n  steps: 1.5", 2, "train.steps must be a whole number"),
        ("train:\n  steps: 1e999999999", 2, "too large"),
        ("train:\n  steps: 0", 2, "greater than or equal to 1"),
        ("train:\n  steps: true", 2, "whole number"),
        ("train:\n  steps:", 2, "but is empty"),
        ("optimizer:\n  lr: nan", 2, "finite"),
        ("optimizer:\n  lr: 0,001", 2, "valid number"),
        ("optimizer:\n  name: muno", 2, "Did you mean `muon`?"),
        ("optimizer:\n  ns_coefficients: [1, 2]", 2, "triples"),
        ("optimizer:\n  name: adamw\n  qk_clip: 100", 3, "needs optimizer.name=muon"),
        ("optimizer:\n  dion2:\n    fraction: 2", 3, "dion2.fraction must be above 0 and at most 1, but is"),
        ("optimizer:\n  dion2:\n    fractoin: 1", 3, "Did you mean `optimizer.dion2.fraction`?"),
        ("optimizer:\n  name: adamw\n  sinkhorn: [a]", 3, "optimizer.sinkhorn needs optimizer.name=muon"),
        ("optimizer:\n  dion2: true\n  momentum: 0.9", 3, "no use for optimizer.momentum"),
        ("optimizer:\n  ns_coefficients: deepseek_v4", 1, "ns_steps=10"),
        ("optimizer:\n  pipeline:\n    memory_budget_bytes: 0", 3, "1 or more"),
        ("optimizer: muon", 1, "is a section"),
        ("model:\n  heads: 4\n  kv_heads: 3", 3, "must divide"),
        ("data:\n  encoding: rot13", 2, "an encoding"),
        ("seed: 1\n---\nseed: 2", 2, "second YAML document"),
        ("seed: !!python/object/apply:os.getpid []", 1, "no tag"),
        ("data:\n  path: *.txt", 2, "quote"),
        ("seed: 1\nplatform: 'cpu\n\n", 2, "not valid YAML"),
        ("seed:\xa01\ndata:", 2, "no-break space"),
        ("```yaml\nseed: 1\n```", 1, "Markdown fence"),
        ("version: 2", 1, "this release"),
        ("seed: 1\n# caf\xe9".encode("cp1252"), 2, "UTF-8"),
    ],
)
def test_an_error_has_file_line_and_cause(load, content, line, words):
    with pytest.raises(ConfigError, match=rf"c\.yaml:{line}: .*{re.escape(words)}"):
        load(content)


def test_limits_on_size_nesting_and_aliases(load):
    doubling = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(15))
    chained = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(50))
    for content, words in [
        ("# " + "x" * 100_000, "100,000 characters"),
        ("a: " + "[" * 20_000, "20 levels"),
        (chained, "20 levels"),
        (doubling, "10,000 values"),
        ("a: &a [*a]", "no earlier anchor"),
    ]:
        with pytest.raises(ConfigError, match=words):
            load(content)


def test_an_override_changes_only_its_own_copy_of_an_alias(load):
    config = load("checkpoint: &often {every: 5}\nlog: *often\nvalidation: {<<: *often}", "log.every=9")
    assert (config.checkpoint.every, config.log.every, config.validation.every) == (5, 9, 5)


def test_overrides(load):
    config = load(
        CLEAN,
        *("train.steps=1", "--train.steps=2", "sample.prompt=[b]A: b=c", "log.profile_steps=[2, 3]"),
        *("optimizer.betas=[0.8,0.9]", "train.max_grad_norm=null", "optimizer.name=AdamW"),
    )
    assert (config.train.steps, config.sample.prompt, config.log.profile_steps) == (2, "[b]A: b=c", (2, 3))
    assert (config.optimizer.betas, config.optimizer.name) == ((0.8, 0.9), "adamw")
    assert config.train.max_grad_norm is None
    for override, words in [
        ("train.stesp=3", "train.steps"),
        ("seed.a=1", "not a section"),
        ("x", "key=value"),
    ]:
        with pytest.raises(ConfigError, match=f"`{override}`.*{words}"):
            load(CLEAN, override)


def test_the_resolved_config_reads_back_the_same(load):
    config = load(
        "model:\n  factory: a.b:C\n  args: {n: 3, p: 1e-3, on: true, s: '1e3', t: no, z: null, l: [1, x]}\n"
        "optimizer: {ns_coefficients: [3, -4.5, 2], views: {'*.qkv.weight': {split: [2, 1]}}}\n"
        'sample: {prompt: "null\\n\\tx "}',
        ranks=2,
    )
    assert config.model.args == {
        "n": 3,
        "p": 1e-3,
        "on": True,
        "s": "1e3",
        "t": "no",
        "z": None,
        "l": [1, "x"],
    }
    assert load(dump_config(config)) == config


def test_mesh_and_batch_are_fitted_to_the_ranks(load):
    config = load(CLEAN, "parallel.shard=2", "parallel.tensor=2", ranks=8)
    assert (config.parallel.replicate, config.train.micro_batch_size) == (2, 4)
    with pytest.raises(
        ConfigError, match="global_batch_size=12 or 18, or train.micro_batch_size=1 or 2 or 4"
    ):
        load(CLEAN, "train.micro_batch_size=3", ranks=2)
    with pytest.raises(ConfigError, match="`parallel.shard=3`.*does not fit 2"):
        load(CLEAN, "parallel.shard=3", ranks=2)


def test_the_default_folder_tells_experiments_apart(load):
    folder = load(CLEAN, ranks=1).output_dir
    assert load(CLEAN, "train.steps=900", "checkpoint.every=1", ranks=4).output_dir == folder
    for change in ("data.path=other.txt", "optimizer.lr=1", "model.dim=64", "seed=4"):
        assert load(CLEAN, change, ranks=1).output_dir != folder


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_the_shipped_configs_are_valid(ranks):
    assert load_config(ROOT / "configs/tiny.yaml", world_size=ranks).parallel.shard == ranks
    assert load_config(ROOT / "configs/smollm2_finetune.yaml", world_size=min(ranks, 4)).model.hf


@pytest.mark.parametrize(
    ("name", "factors"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 0.8, 0.6, 0.4, 0.2]),
        ("cosine", [0.5, 1, 0.88284, 0.6, 0.31716, 0.2]),
        ("wsd", [0.5, 1, 1, 1, 0.6, 0.2]),
    ],
)
def test_schedules(name, factors):
    schedule = ScheduleConfig(name=name, warmup_steps=2, decay_fraction=1 / 3, final_lr_ratio=0.2)
    assert [schedule.factor(step, 6) for step in range(1, 7)] == pytest.approx(factors, abs=1e-5)


def test_the_documented_reference_is_the_schema():
    assert all(field.description or isinstance(field.default, Section) for _, field in schema_fields())
    page = (ROOT / "docs/reference.md").read_text("utf-8")
    assert page == with_reference(page), (
        "Run: python -m hyper_parallel.train.config.reference docs/reference.md"
    )
