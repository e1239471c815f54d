"""The CUDA and Ascend classes: what they say where the device is missing, and how they drive one."""

import inspect
import json
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import get_platform
from hyper_parallel.cli import main
from hyper_parallel.platform import Event, PlatformBroken, PlatformUnavailable, Stream
from hyper_parallel_ascend import AscendPlatform
from hyper_parallel_ascend import backend as ascend
from hyper_parallel_cuda import CudaPlatform
from hyper_parallel_cuda import backend as cuda
from hyper_parallel_sim import refusals
from hyper_parallel_sim.refusals import Refused
from hyper_parallel_sim.runtimes import CudaRuntime, TorchNpu
from tests.legs import leg_platform
from tests.ranks import run_ranks
from tests.train.runs import Workspace


@pytest.fixture(params=[False, True], ids=["no card", "a card"])
def failure(request, monkeypatch, tmp_path):
    """The class of error due on a host without, and then with, a device file."""
    for backend in (cuda, ascend):
        monkeypatch.setattr(backend, "_DEVICE_FILES", str(tmp_path / "card[0-9]"))
    for variable in ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"):
        monkeypatch.delenv(variable, raising=False)
    if request.param:
        (tmp_path / "card0").touch()
    return PlatformBroken if request.param else PlatformUnavailable


@pytest.mark.parametrize(
    ("built", "warning", "words"),
    [
        (False, None, "built without CUDA"),
        (True, "The NVIDIA driver on your system is too old (Triggered internally at x.cpp)", "too old$"),
        (True, None, "nvidia-smi"),
    ],
)
def test_why_cuda_cannot_run(monkeypatch, failure, built, warning, words):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warning and warnings.warn(warning, stacklevel=1))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    with pytest.raises(PlatformUnavailable, match=words) as error:
        CudaPlatform()
    assert error.type is failure


def test_a_gpu_hidden_on_purpose_is_absent_and_not_broken(monkeypatch, failure):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(PlatformUnavailable, match="hides every GPU") as error:
        CudaPlatform()
    assert error.type is PlatformUnavailable


@pytest.mark.parametrize(
    ("version", "source", "words"),
    [
        (None, None, r"not installed.*pip install 'torch-npu==\d+\.\d+\.\*'"),
        ("2.1.0.post3", "", "torch-npu 2.1.0.post3 does not match torch"),
        (torch.__version__, "raise ImportError('libhccl.so: cannot open shared object file')", "set_env.sh"),
        (torch.__version__, "raise RuntimeError('Two accelerators cannot be used')", "CPU build"),
        (torch.__version__, "raise OSError('undefined symbol')", "undefined symbol"),
        (torch.__version__, "class npu:\n    is_available = bool", "npu-smi"),
    ],
)
def test_why_ascend_cannot_run(monkeypatch, failure, version, source, words):
    def import_module(name):
        exec(source, names := {})
        return SimpleNamespace(**names)

    finder = SimpleNamespace(find_spec=lambda name: version)
    monkeypatch.setattr(ascend, "importlib", SimpleNamespace(util=finder, import_module=import_module))
    monkeypatch.setattr(ascend, "_installed_version", lambda: version)
    with pytest.raises(PlatformUnavailable, match=words) as error:
        AscendPlatform()
    assert error.type is failure


@pytest.mark.parametrize(
    ("make", "device", "backend"),
    [
        (lambda: CudaPlatform(CudaRuntime()), "cuda", "cpu:gloo,cuda:nccl"),
        (lambda: AscendPlatform(TorchNpu()), "npu", "cpu:gloo,npu:hccl"),
    ],
)
def test_each_rank_takes_its_own_device_before_any_group_is_made(monkeypatch, make, device, backend):
    platform = make()
    # torch knows the name "npu" only once torch-npu is loaded.
    monkeypatch.setattr("hyper_parallel.platform.accelerator.torch", SimpleNamespace(device=_Device))
    monkeypatch.setattr(
        "hyper_parallel.platform.interface.make_mesh", lambda *args: (*args[:2], platform.device)
    )
    monkeypatch.setattr("hyper_parallel.platform.interface.IN_USE.made_mesh", None)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert platform.device.index == 0 and not platform.module.is_initialized()
    assert platform.init_mesh() == (backend, device, _Device(device, 3))
    # As under mp.spawn, where the program chooses its device and joins the job itself.
    monkeypatch.delenv("LOCAL_RANK")
    platform.module.set_device(5)
    assert platform.init_mesh()[2].index == 5
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "17")
    monkeypatch.delenv("HYPER_PARALLEL_SHARE_GPUS")
    with pytest.raises(PlatformUnavailable, match="17 processes need .* shows 16"):
        platform.init_mesh()


def _Device(type, index):
    return SimpleNamespace(type=type, index=index)


@pytest.mark.parametrize(
    ("ranks", "index", "backend"), [(2, 1, "cuda:nccl"), (4, 1, "cuda:gloo"), (3, 0, "cuda:gloo")]
)
def test_ranks_share_gpus_over_gloo_only_where_they_have_to(monkeypatch, ranks, index, backend):
    monkeypatch.setenv("HYPER_PARALLEL_SHARE_GPUS", "1")
    platform = CudaPlatform(CudaRuntime(device_count=2))
    platform.set_device(ranks - 1, ranks)
    assert (platform.device.index, platform.process_group_backend) == (index, f"cpu:gloo,{backend}")


@pytest.mark.parametrize(
    ("name", "major", "dtype", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 9, torch.bfloat16, 989),
        ("NVIDIA H100 PCIe", 9, torch.bfloat16, 756),
        ("NVIDIA A100-SXM4-80GB", 8, torch.bfloat16, 312),
        ("NVIDIA RTX A1000", 8, torch.bfloat16, None),
        ("Tesla V100-SXM2-32GB", 7, torch.float32, None),
    ],
)
def test_capabilities_follow_the_gpu(name, major, dtype, tflops):
    runtime = CudaRuntime()
    runtime.get_device_properties = lambda device: SimpleNamespace(name=name, major=major)
    capabilities = CudaPlatform(runtime).capabilities
    assert (capabilities.matmul_dtype, capabilities.peak_flops) == (dtype, tflops and tflops * 1e12)


def assert_stands_in_for(stand_in, real):
    """The real module has each name of the stand-in, and takes the same calls."""
    names = [name for name, _ in inspect.getmembers(stand_in, callable) if not name.startswith("_")]
    assert len(names) > 10
    for name in names:
        target = getattr(real, name)
        theirs = list(
            inspect.signature(target.__new__ if inspect.isclass(target) else target).parameters.values()
        )
        theirs = [p for p in theirs[inspect.isclass(target) :] if p.kind is not p.VAR_KEYWORD]
        ours = list(inspect.signature(getattr(stand_in, name)).parameters)
        assert [parameter.name for parameter in theirs[: len(ours)]] == ours, name
        assert all(parameter.default is not parameter.empty for parameter in theirs[len(ours) :]), name


def assert_has_the_protocols(real):
    for protocol, actual in ((Stream, real.Stream), (Event, real.Event)):
        for name, method in vars(protocol).items():
            if not name.startswith("_"):
                assert list(inspect.signature(getattr(actual, name)).parameters) == list(
                    inspect.signature(method).parameters
                )


def test_the_stand_in_has_only_what_torch_cuda_has():
    assert_stands_in_for(CudaRuntime(), torch.cuda)
    assert_has_the_protocols(torch.cuda)


def _refusals(name):
    attempts = {
        "strided": lambda: dist.all_reduce(torch.ones(4)[::2]),
        "int16": lambda: dist.broadcast(torch.ones(4, dtype=torch.int16), 0),
        "float64 sum": lambda: dist.all_reduce(torch.ones(4, dtype=torch.float64)),
        "avg": lambda: dist.all_reduce(torch.ones(4), dist.ReduceOp.AVG),
        "sum": lambda: dist.all_reduce(torch.ones(4)),
    }
    refused = set()
    for what, attempt in attempts.items():
        try:
            with get_platform(name).checking():
                attempt()
        except RuntimeError as error:
            # gloo has refusals of its own.
            refused.update([what] * isinstance(error, Refused))
    return refused


@pytest.mark.parametrize(
    ("name", "refused"),
    [("sim-cuda", {"strided", "int16"}), ("sim-ascend", {"strided", "float64 sum", "avg"})],
)
def test_stand_ins_refuse_what_their_collectives_refuse(name, refused):
    assert run_ranks(1, _refusals, name) == [refused]


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: x.double(),
        lambda x: x.sum(dtype=torch.float64),
        lambda x: torch._foreach_mul_([x], x.sum()),
        lambda x: torch._foreach_addcdiv_([x], [x], [x], [0.5]),
        lambda x: torch._foreach_copy_([x.bfloat16()], [x.pin_memory()]),
        lambda x: torch._foreach_copy_([x.pin_memory()], [x.repeat(2)[::2]]),
    ],
)
def test_the_library_may_not_ask_an_npu_for_what_it_lacks(monkeypatch, attempt):
    with get_platform("sim-ascend").checking():
        attempt(torch.ones(2))
        monkeypatch.setattr(refusals, "_LIBRARY", __file__)
        with pytest.raises(Refused):
            attempt(torch.ones(2))


def test_nothing_compiled_runs_on_an_npu_so_the_trainer_refuses_it(tmp_path, capsys):
    with get_platform("sim-ascend").checking(), pytest.raises(RuntimeError, match="compile"):
        torch.compile(lambda x: x + 1)(torch.ones(2))
    work = Workspace(tmp_path)
    assert (
        main(["train", str(work.file), *work.overrides("platform=sim-ascend", "parallel.compile=true")]) == 2
    )
    assert "Set parallel.compile=false" in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.every_platform
def test_the_profiler_writes_a_trace(tmp_path):
    platform = leg_platform()
    with platform.profiler() as profile, torch.profiler.record_function("a step"):
        torch.ones(4, device=platform.device).sum()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    assert "a step" in json.dumps(json.loads((tmp_path / "trace.json").read_text()))
