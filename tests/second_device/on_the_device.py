"""The platform contract, HSDP's failures and the trainer on the second device type, beside the CPU."""

import contextlib
import json
from unittest import mock

import pytest
import torch

from hyper_parallel.platform.contract import run_contract
from hyper_parallel.train.export import export
from hyper_parallel.train.models.build import open_model
from hyper_parallel.train.watch.monitor import Monitor
from tests.hsdp import test_awkward_models as awkward_models
from tests.hsdp import test_random_models as random_models
from tests.hsdp import test_replay as replay
from tests.hsdp import test_several_models as several_models
from tests.legs import leg_platform
from tests.platform.test_check_command import check
from tests.ranks import run_ranks
from tests.second_device.runtime import host_waits
from tests.train import reference
from tests.train.test_fine_tuning import base, chats
from tests.train.tiny_hf import CHAT_TEMPLATE, save_tiny_model

pytestmark = pytest.mark.every_platform


def test_it_refuses_tensors_in_two_places_and_freed_ones():
    on_device = torch.ones(3, device="second:0")
    for other in (torch.ones(3), torch.ones(3, device="second:1")):
        with pytest.raises(RuntimeError, match="same device|has tensors on"):
            on_device + other
    on_device.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        on_device.sum()


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda x: (x * 2).sum().backward(), 0),
        (lambda x: torch.ones(3).pin_memory().to(x.device, non_blocking=True), 0),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True), 1),
        (lambda x: x.sum().item(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x[[0, 2]], 1),
        (lambda x: x.nonzero(), 1),
    ],
)
def test_it_sees_the_waits_of_the_host(action, waits):
    x = torch.ones(3, device="second", requires_grad=True)
    with host_waits() as seen:
        action(x)
    assert len(seen) == waits, seen


def test_a_download_arrives_only_with_a_wait():
    on_host = torch.zeros(3).pin_memory().copy_(torch.ones(3, device="second"), non_blocking=True)
    assert on_host.isnan().all()
    leg_platform().synchronize()
    assert on_host.tolist() == [1, 1, 1]


def _failures_of_the_contract():
    return [outcome for outcome in run_contract(leg_platform()) if outcome.error]


def test_the_contract():
    assert run_ranks(2, _failures_of_the_contract) == [[], []]


def test_the_check_command(tmp_path):
    done = check("--nproc", "2", folder=tmp_path)
    assert done.returncode == 0 and "FSDP2" in done.stdout, done.stdout + done.stderr


# Here backward runs in a thread of its own, as on an accelerator.
test_when_one_rank_raises = replay.test_when_one_rank_raises_all_do_and_training_goes_on
test_a_backward_within_a_forward = replay.test_a_backward_within_a_forward_leaves_its_gradients_there_and_then
test_held_gradients_outlive_a_failure = several_models.test_held_gradients_outlive_another_models_failure
test_a_frozen_model = (
    several_models.test_a_frozen_model_keeps_its_held_gradients_when_a_backward_through_it_fails
)
test_all_ranks_drop = (
    several_models.test_all_ranks_drop_the_held_gradients_of_a_model_that_any_rank_had_reached
)
test_blocks_without_a_root = several_models.test_blocks_without_a_root_drop_their_held_gradients_together
test_a_thread_evaluates = several_models.test_a_thread_evaluates_a_model_with_its_own_process_group
test_a_deleted_model = several_models.test_a_deleted_model_that_held_gradients_back_is_freed
test_two_random_models = random_models.test_two_random_models_on_every_platform


@pytest.mark.parametrize(
    "name",
    [
        "an_exception_on_every_rank_then_the_next_batch",
        "a_buffer_that_modules_share_stays_shared",
    ],
)
def test_awkward_models(name):
    awkward_models.test_equals_one_process(name, (2, 2))


@contextlib.contextmanager
def noting_waits():
    """All waits from one row of the metrics to the next go into a file beside them."""
    record = Monitor.record

    def noting(monitor, metrics):
        with open(monitor._folder.path / f"waits-{monitor._job.rank}", "a") as file:
            print(json.dumps(seen), file=file)
        seen.clear()
        record(monitor, metrics)

    with host_waits() as seen, mock.patch.object(Monitor, "record", noting):
        yield


def steady_waits(work, *settings, ranks=2, name="run"):
    """Of the rank and the step that have the most, once the first two steps have made their plans."""
    work.train("validation.every=0", *settings, ranks=ranks, name=name, within=noting_waits)
    files = (work.path / name).glob("waits-*")
    return max((json.loads(line) for file in files for line in file.read_text().splitlines()[2:]), key=len)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, ""),
        (2, "train.micro_batch_size=1 parallel.activation_checkpointing=true precision.param=bf16"),
        (2, "optimizer.name=adamw optimizer.clip_norm=0.1 optimizer.clip_value=0.1"),
        (2, "optimizer.dion2=true optimizer.cautious_decay=true"),
        (4, "parallel.replicate=2 optimizer.normuon=true optimizer.per_head=true"),
        (4, "parallel.tensor=2 optimizer.qk_clip=0.01 train.micro_batch_size=2"),
    ],
)
def test_a_steady_step_blocks_the_host_once(work, ranks, settings):
    waits = steady_waits(work, *settings.split(), ranks=ranks)
    assert len(waits) == 1, waits


def test_a_step_of_a_transformers_model_blocks_the_host_once(work):
    save_tiny_model(work.path / "model", "llama")
    work.file.write_text(work.file.read_text().partition("\n")[2])
    waits = steady_waits(work, f"model.hf={work.path / 'model'}", "train.micro_batch_size=1")
    assert len(waits) == 1, waits


@pytest.mark.parametrize("expert", [1, 2])
def test_a_layer_of_experts_blocks_the_host_once_on_the_portable_kernels(work, expert):
    save_tiny_model(work.path / "model", "qwen3_moe")
    work.file.write_text(work.file.read_text().partition("\n")[2])
    waits = steady_waits(work, f"model.hf={work.path / 'model'}", f"parallel.expert={expert}")
    assert len(waits) == 1 + 2, waits


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, "optimizer.normuon=true optimizer.pipeline.max_bucket_matrices=2"),
        (4, "parallel.replicate=2 optimizer.dion2=true"),
        (4, "parallel.tensor=2 optimizer.qk_clip=0.01"),
    ],
)
def test_offload_changes_no_loss_and_adds_no_wait_for_a_layer(work, ranks, settings):
    shallow, deep = (
        steady_waits(
            work, "parallel.offload=true", f"model.layers={n}", *settings.split(), ranks=ranks, name=f"{n}"
        )
        for n in (4, 8)
    )
    assert len(deep) == len(shallow) <= 8, deep
    work.train("model.layers=4", *settings.split(), ranks=ranks)
    assert work.column("loss", "4") == pytest.approx(work.column("loss"), abs=1e-5)


@pytest.mark.parametrize("offload", [False, True])
def test_training_saving_resuming_and_exporting_equal_a_plain_loop_on_the_cpu(work, offload):
    settings = ["model.factory=tests.train.own_models:Toy", "optimizer.name=adamw", "checkpoint.every=1"]
    settings += [f"parallel.offload={offload}"]
    work.train(*settings, "train.steps=3", ranks=2)
    # The one before the last was written in the background.
    (work.path / "run/checkpoints/step-00000003/manifest.json").unlink()
    assert "Resuming from step 2" in work.train(*settings, "parallel.replicate=2", ranks=4)
    config = work.config(*settings)
    torch.manual_seed(config.seed)
    model = open_model(config.model).construct()
    losses, norms = reference.plain_training(model, config)
    assert work.column("loss") == pytest.approx(losses, abs=1e-5)
    assert work.column("grad_norm") == pytest.approx(norms, rel=1e-4)
    assert work.column("val_loss")[-1] == pytest.approx(reference.held_out_loss(model, config), abs=1e-5)
    export(work.path / "run", work.path / "out", None, print)
    assert (work.path / "out/model.safetensors").exists()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", "parallel.activation_checkpointing=selective optimizer.qk_clip=0.01"),
        ("mistral", "parallel.context=2"),
        (None, "data.packing=false"),
    ],
)
def test_a_step_of_packed_chats_blocks_the_host_once(work, family, settings):
    model = [base(work, family, template=CHAT_TEMPLATE)[1]] if family else []
    waits = steady_waits(work, *model, *chats(work), "train.micro_batch_size=2", *settings.split())
    assert len(waits) == 1, waits
