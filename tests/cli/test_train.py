import contextlib
import os
import pty
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest

from hyper_parallel.cli import main
from hyper_parallel.cli import train as train_command
from hyper_parallel.train.checkpoint.run_folder import RunFolder
from hyper_parallel.train.ranks import signals
from hyper_parallel.train.watch.display import Display
from tests.ranks import free_port
from tests.train.runs import ROOT

LONG = "train.steps=60", "checkpoint.every=1"


@pytest.fixture
def start(work):
    """Starts `hyper-parallel train` as a user would, and ends what is left of it after the test."""
    with contextlib.ExitStack() as stack:

        def start(*words, launcher=(), output=subprocess.PIPE, name="run"):
            command = [sys.executable, *launcher, "-m", "hyper_parallel", "train", str(work.file)]
            environment = {
                "PYTHONPATH": f"{ROOT}:{ROOT / 'platforms'}",
                "OMP_NUM_THREADS": "1",
                "TERM": "xterm",
            }
            process = subprocess.Popen(
                command + work.overrides(*words, name=name),
                env=os.environ | environment,
                stdout=output,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_flags_and_overrides_mix_in_any_order(work, monkeypatch):
    configs = []
    monkeypatch.setattr(train_command, "train", lambda config, platform: configs.append(config))
    words = ["--seed=1", "seed=2", str(work.file), "train.steps=3", "--nproc", "1", "--train.steps=4"]
    assert main(["train", *words, "--optimizer.lr", "0.5", "--sample.prompt=a b"]) == 0
    (config,) = configs
    assert (config.seed, config.train.steps, config.optimizer.lr, config.sample.prompt) == (2, 4, 0.5, "a b")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["optimzer.lr=1"], "Did you mean `optimizer`?"),
        (["train.global_batch_size=3"], "train.global_batch_size=2 or 4"),
        (["parallel.shard=4"], "Start 4 processes"),
        (["platform=tpu"], "no platform 'tpu'"),
        (["data.path=[/b]nothing.txt"], "[/b]nothing.txt"),
        (["train.steps", "=", "3"], "no spaces around"),
        (["--verbose"], "not an override"),
    ],
)
def test_bad_input_is_refused_before_any_process_starts(work, monkeypatch, capsys, words, message):
    monkeypatch.setattr(train_command, "launch", lambda args: pytest.fail("It started processes."))
    assert main(["train", str(work.file), "--nproc", "2", *words]) != 0
    error = capsys.readouterr().err
    assert message in error and "Traceback" not in error


@pytest.mark.parametrize("words", [["train"], ["train", "."], ["train", "none.yaml"], ["export", ".", "out"]])
def test_a_missing_file_shows_no_traceback(work, monkeypatch, capsys, words):
    monkeypatch.chdir(work.path)
    assert main(words) != 0
    assert capsys.readouterr().err.startswith("error: ")


def test_a_second_run_is_refused_before_any_process_starts(work, monkeypatch, capsys):
    monkeypatch.setattr(train_command, "launch", lambda args: pytest.fail("It started processes."))
    with RunFolder(work.path / "run").claimed():
        assert main(["train", str(work.file), "--nproc", "2", *work.overrides()]) == 1
    assert "Another run is using" in capsys.readouterr().err


def test_a_closed_pipe_does_not_end_the_run(monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        Display().say("step 1")
        assert os.path.samestat(os.fstat(writing), os.stat(os.devnull))


@pytest.mark.parametrize(
    ("second", "quits"), [(signal.SIGINT, True), (signal.SIGHUP, False), (signal.SIGTERM, False)]
)
def test_only_a_second_ctrl_c_quits_without_saving(second, quits):
    with (
        mock.patch.object(signals, "_SECONDS_APART", -1),
        mock.patch.object(os, "_exit") as leave,
        signals.StopRequest(mock.Mock(is_main=False)),
    ):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(second)
    assert leave.called == quits


@pytest.mark.slow
def test_a_save_that_fails_after_a_signal_does_not_exit_as_if_it_had_saved(work, start):
    process, metrics = (
        start("train.steps=5000", "checkpoint.every=0", "--nproc", "2"),
        work.path / "run/metrics.jsonl",
    )
    wait_for(lambda: metrics.exists() and metrics.read_text(), process)
    (work.path / "run/checkpoints").touch()
    process.send_signal(signal.SIGUSR1)
    assert "Cannot write" in process.communicate(timeout=100)[1] and process.returncode == 1


@pytest.mark.slow
def test_killed_in_mid_save_then_interrupted_it_ends_with_the_losses_of_an_unbroken_run(work, start):
    checkpoints = work.path / "run/checkpoints"
    process = start(*LONG, "--nproc", "2")
    wait_for(
        lambda: any(checkpoints.glob("step-*")) and (checkpoints / ".unfinished/__0_0.distcp").exists(),
        process,
    )
    process.kill()
    # The pipes close only when the ranks have followed their launcher.
    process.communicate(timeout=20)
    reached = len(work.metrics())
    assert reached < 60

    process = start(*LONG, "checkpoint.every=0", "--nproc", "2")
    wait_for(lambda: (work.path / "run/metrics.jsonl").read_text().count("\n") > reached, process)
    process.send_signal(signal.SIGINT)
    output, errors = process.communicate(timeout=100)
    assert (process.returncode, errors) == (130, "")
    assert f"Stopped and saved at step {len(work.metrics())}." in output

    process = start("--nproc=2", *LONG, "checkpoint.every=0", "sample.prompt=$$ ${local_rank}")
    output, errors = process.communicate(timeout=200)
    assert (process.returncode, errors) == (0, "")
    assert "Sample:\n$$ ${local_rank}" in output and "step 60/60" in output and "\x1b" not in output
    work.train("train.steps=60", name="unbroken", ranks=2)
    assert work.column("step") == list(range(1, 61))
    assert work.column("loss") == work.column("loss", "unbroken")
    assert main(["export", str(work.path / "run"), str(work.path / "out"), "--dtype", "bf16"]) == 0
    assert '"dtype": "bfloat16"' in (work.path / "out/config.json").read_text()


def test_a_failing_ranks_error_is_shown_once_with_its_rank(start):
    process = start("model.factory=tests.train.own_models:Toy", "model.args.failing_rank=1", "--nproc", "2")
    _, errors = process.communicate(timeout=200)
    assert process.returncode == 1
    assert errors.startswith("[rank 1] Traceback") and errors.endswith("ZeroDivisionError: the toy broke\n")
    assert errors.count("Traceback") == 1


@pytest.mark.slow
def test_two_torchrun_launchers_make_one_job(work, start):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={free_port()}")
    nodes = [
        start("--parallel.replicate=2", launcher=[*torchrun, f"--node-rank={node}"]) for node in range(2)
    ]
    outputs = [node.communicate(timeout=200) for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert "replicate 2" in outputs[0][0] and outputs[1][0] == ""
    work.train(name="one")
    assert work.column("loss") == pytest.approx(work.column("loss", "one"), abs=1e-5)


def test_a_terminal_gets_a_progress_bar(start):
    ours, theirs = pty.openpty()
    process = start("validation.every=0", output=theirs, name="[red]run")
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while block := terminal.read(4096):
            shown += block
    assert (process.wait(timeout=20), process.stderr.read()) == (0, "")
    assert b"\x1b[" in shown and b"4/4" in shown and b"[red]run" in shown and b"grad norm" not in shown


def test_running_out_of_descriptors_names_the_cure(work, monkeypatch, capsys):
    def train(config, platform):
        raise RuntimeError("[/gloo/transport/tcp/socket.cc:26] socket: Too many open files")

    monkeypatch.setattr(train_command, "train", train)
    assert main(["train", str(work.file), *work.overrides()]) == 1
    assert "ulimit -n" in (error := capsys.readouterr().err) and "Traceback" not in error
