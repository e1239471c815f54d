"""Mixes and batches that change during a run, and stages that read on."""

import contextlib
import json
import re
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

from hyper_parallel.train.config.load import dump_config, load_config
from hyper_parallel.train.data.config import DataConfig
from hyper_parallel.train.data.order import Cursor, read_on
from hyper_parallel.train.errors import ConfigError, TrainError
from tests.train.token_files import write_megatron

SOURCES = {"a": 1, "b": 2, "c": 3}


@pytest.fixture
def mix(work):
    """Each source has 40 windows of 16 tokens, which start with the source's number and their own."""
    for name, number in SOURCES.items():
        write_megatron(work.path / name, [*([number, at, *[9] * 14] for at in range(40)), [9]])

    def mix(**weights):
        sources = ", ".join(f"{{path: {work.path / name}, weight: {w}}}" for name, w in weights.items())
        return "data.path=null", "data.validation_fraction=0", "sample.tokens=0", f"data.mix=[{sources}]"

    return mix


class Recording:
    """Notes, for each rank, the first two tokens of every row that its loader uploads for a step."""

    def __init__(self, path):
        self.path = path

    @contextlib.contextmanager
    def __call__(self):
        from hyper_parallel.train.run.trainer import Trainer

        accumulate = Trainer._accumulate_gradients

        def recording(trainer, whole):
            batches = whole.micro_batches
            rows = [row[:2] for b in batches for row in b.inputs[b.is_real[:, 0] > 0].tolist()]
            with open(self.path, "a") as file:
                file.write(json.dumps([trainer.progress.step + 1, rows]) + "\n")
            return accumulate(trainer, whole)

        with mock.patch.object(Trainer, "_accumulate_gradients", recording):
            yield

    def by_step(self):
        steps = {}
        for step, rows in map(json.loads, self.path.read_text().splitlines()):
            steps[step] = sorted(steps.get(step, []) + list(map(tuple, rows)))
        return [steps[step] for step in sorted(steps)]

    def rows(self):
        return [row for step in self.by_step() for row in step]


def table_in(output):
    return [
        tuple(row)
        for row in re.findall(r"^ +([\d,]+) +([\d.]+%) +(\S+(?: after \S+)?)  .*/(\w)$", output, re.M)
    ]


def test_weights_and_batch_change_at_their_steps_and_resume_on_another_mesh(work, mix):
    settings = (
        *mix(a="{0: 3, 2: 0, 4: 1}", b=1, c="{0: 0, 3: 2}"),
        "train.global_batch_size={0: 4, 1: 8, 3: 12}",
    )
    whole, broken = Recording(work.path / "whole.rows"), Recording(work.path / "broken.rows")
    output = work.train(*settings, "train.steps=6", name="whole", within=whole)
    counts = [Counter(source for source, _ in step) for step in whole.by_step()]
    expected = [(3, 1, 0), (6, 2, 0), (0, 8, 0), (0, 4, 8), (3, 3, 6), (3, 3, 6)]
    assert [tuple(count[number] for number in SOURCES.values()) for count in counts] == expected
    assert len(set(whole.rows())) == 56 and work.column("tokens", "whole")[-1] == 56 * 16
    assert table_in(output) == [
        ("641", "26.8%", "0.375", "a"),
        ("641", "37.5%", "0.525", "b"),
        ("641", "35.7%", "0.5", "c"),
    ]

    for steps, ranks in ((1, 2), (3, 4), (6, 2)):
        resumed = work.train(*settings, f"train.steps={steps}", ranks=ranks, within=broken)
    assert broken.by_step() == whole.by_step() and table_in(resumed) == table_in(output)
    np.testing.assert_allclose(work.column("loss"), work.column("loss", "whole"), atol=1e-4)


def test_epochs_end_exactly_under_a_ramp(work, mix):
    seen = Recording(work.path / "rows")
    output = work.train(
        *mix(a=1),
        "train.steps=null",
        "train.epochs=1",
        "train.global_batch_size={0: 4, 2: 12, 90: 4}",
        within=seen,
    )
    assert list(map(len, seen.by_step())) == [4, 4, 12, 12, 8] and len(set(seen.rows())) == 40
    assert "takes 5 steps, and makes 1 pass" in output


def test_only_the_weights_of_steps_to_come_may_change_on_resuming(work, mix):
    work.train(*mix(a=1, b=1), "train.steps=2")
    with pytest.raises(TrainError, match="weights of data.mix have changed from step 2 on, which is done"):
        work.train(*mix(a="{0: 1, 1: 3}", b=1))
    seen = Recording(work.path / "rows")
    assert "have changed from step 3 on" in work.train(*mix(a="{0: 1, 2: 0}", b=1), within=seen)
    assert {source for source, _ in seen.rows()} == {SOURCES["b"]}


@contextlib.contextmanager
def another_schedule_on_rank_1():
    origins = DataConfig.origins

    def changed(config):
        return [replace(origin, weight={0: 1, 3: 1 + dist.get_rank()}) for origin in origins(config)]

    with mock.patch.object(DataConfig, "origins", changed):
        yield


def test_hosts_whose_later_weights_differ_are_refused(work, mix):
    with pytest.raises(TrainError, match="ranks read different training data"):
        work.train(*mix(a=1, b=1), ranks=2, within=another_schedule_on_rank_1)


def test_stages_read_on_whatever_their_weights_order_and_seed(work, mix):
    stages = [
        (*mix(a=3, b=1), "train.steps=3"),
        (*mix(c=1, b=1), "seed=5"),
        (*mix(b=1, a=1), "train.steps=6"),
    ]
    rows = []
    for number, settings in enumerate(stages):
        earlier = [f"checkpoint.init_from={work.path}/stage{number - 1}"] * bool(number)
        seen = Recording(work.path / f"rows{number}")
        begun = work.train(*settings, *earlier, "train.steps=1", name=f"stage{number}", ranks=2, within=seen)
        assert ("/b reads on where the earlier stage stopped" in begun) == bool(number)
        output = work.train(*settings, *earlier, name=f"stage{number}", within=seen)
        rows += seen.by_step()
    assert table_in(output) == [
        ("641", "50.0%", "0.6 after 0.55", "b"),
        ("641", "50.0%", "0.6 after 0.45", "a"),
    ]
    for source, taken in ((1, 42), (2, 46)):
        # No window comes again before the step in which the last unread one does.
        steps = [[at for number, at in step if number == source] for step in rows]
        so_far = [sum(steps[: count + 1], []) for count in range(len(steps))]
        assert [len(set(each)) for each in so_far] == [min(40, len(each)) for each in so_far]
        assert len(so_far[-1]) == taken


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_stage_with_longer_sequences_reads_on_or_says_that_it_cannot(work, mix, shuffle):
    settings, seen = (*mix(a=1), f"data.shuffle={shuffle}", "train.steps=1"), Recording(work.path / "rows")
    work.train(*settings, name="first")
    output = work.train(*settings, f"checkpoint.init_from={work.path}/first", "data.seq_len=32", within=seen)
    assert ("cannot read on" in output) == shuffle
    assert shuffle or seen.rows() == [(1, at) for at in range(8, 24, 2)]


@pytest.mark.parametrize(
    ("is_in_place", "changes"),
    [
        (False, {"sequences": 1000}),
        (False, {"seq_len": 8}),
        (False, {"seq_len": 8, "sequences": 200}),
        (True, {"sequences": 109}),
        (True, {"content": "another shard of the same size"}),
    ],
)
def test_a_source_whose_sequences_are_others_starts_anew_with_a_warning(is_in_place, changes):
    start, said = Cursor("a", "tokens", 16, 100, is_in_place), []
    (cursor,) = read_on([replace(start, **changes)], [replace(start, taken=40)], said.append)
    assert cursor.taken == 0 and "cannot read on" in said[0]


@pytest.mark.filterwarnings("error")
def test_a_source_that_may_share_files_with_an_earlier_one_gets_another_order():
    earlier = Cursor("a/[0-2].bin", "three files", 16, 100, True, taken=40, shuffle_key="0/0")
    new, _ = read_on([Cursor("a", "four files", 16, 130, True, shuffle_key="0/0")], [earlier], print)
    assert new.taken == 0 and new.shuffle_key not in (None, earlier.shuffle_key)


def test_a_stage_says_when_it_may_validate_on_what_the_earlier_one_learnt(work):
    settings = "train.steps=1", "sample.tokens=0"
    work.train(*settings, name="first")
    for name, seq_len in ("same", 16), ("longer", 32):
        output = work.train(
            *settings, f"checkpoint.init_from={work.path}/first", f"data.seq_len={seq_len}", name=name
        )
        assert ("holds out other sequences" in output) == (name == "longer")


def test_another_checkpoint_to_start_from_is_refused_though_the_first_was_pruned(work):
    work.train("checkpoint.keep=1", "train.stop_at=1", name="first")
    start = f"checkpoint.init_from={work.path}/first/checkpoints/step-0000000"
    work.train(f"{start}1", "train.stop_at=1")
    work.train("checkpoint.keep=1", "train.stop_at=2", name="first")
    with pytest.raises(TrainError, match="checkpoint.init_from was"):
        work.train(f"{start}2")


def test_a_schedule_is_stored_and_read_back_without_a_warning(work, mix):
    config = work.config(*mix(a="{9: 1, 0: 0.5}", b=2), "train.global_batch_size={0: 4, 2e3: 8}")
    assert config.train.global_batch_size == {0: 4, 2000: 8} and config.data.mix[0].weight == {0: 0.5, 9: 1}
    work.file.write_text(dump_config(config))
    assert load_config(work.file) == config


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("train.global_batch_size={2: 8}", "global_batch_size must name each step once, and step 0"),
        ("train.global_batch_size={0: 8, 10: 4, 1e1: 2}", "must name each step once"),
        ("train.global_batch_size={0: 8, late: 4}", "must have numbers of steps as its keys"),
        ("train.global_batch_size={0: 8, 3: 0}", "greater than or equal to 1"),
        ("train.global_batch_size={0: 8, 3: 9}", "a global batch of 9 does not divide among 2"),
        ("data.mix=[{path: a, weight: {0: 1, 5: 0}}]", "all weights of data.mix are 0 after 5 steps"),
        ("data.mix=[{path: a, weight: {0: -1}}]", "greater than or equal to 0"),
        ("data.mix=[{path: a, weight: {0: inf}}]", "finite"),
        ("data.mix=[{path: a, weight: 0}]", "greater than 0"),
    ],
)
def test_a_bad_schedule_is_refused(work, setting, words):
    with pytest.raises(ConfigError, match=words):
        work.config("data.path=null", setting, ranks=2)
