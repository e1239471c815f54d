from importlib.metadata import EntryPoint

import pytest
import torch

from hyper_parallel import get_platform
from hyper_parallel.platform import PlatformBroken, PlatformUnavailable, lookup
from hyper_parallel_cpu import CpuPlatform


class Working(CpuPlatform):
    name, auto_priority, device = "working", 10, torch.device("meta")


class Absent(Working):
    def __init__(self):
        raise PlatformUnavailable("no such card here")


class Broken(Working):
    def __init__(self):
        raise PlatformBroken("the driver is too old")


@pytest.fixture
def install(monkeypatch):
    """Makes the given classes of this module the only backends beside cpu and sim."""

    def install(*classes):
        targets = {name.lower(): f"{__name__}:{name}" for name in classes}
        targets |= {name: lookup._BUILT_IN[name] for name in ("cpu", "sim")}
        entries = {name: EntryPoint(name, target, "") for name, target in targets.items()}
        monkeypatch.setattr(lookup, "_backends", lambda: entries)
        monkeypatch.setattr(lookup, "_survey", lookup._survey.__wrapped__)
        monkeypatch.setattr(lookup.IN_USE, "made_mesh", None)
        monkeypatch.delenv("HYPER_PARALLEL_PLATFORM")

    return install


@pytest.mark.parametrize(
    ("installed", "chosen"),
    [
        ((), "cpu"),
        (("Absent",), "cpu"),
        (("Absent", "Working"), "working"),
        (("Broken", "Working"), "working"),
    ],
)
def test_the_accelerator_that_is_there_else_the_cpu(install, installed, chosen):
    install(*installed)
    assert get_platform().name == get_platform("auto").name == chosen


@pytest.mark.parametrize(
    ("backend", "cause"), [("Broken", "driver is too old"), ("Misspelt", "does not load")]
)
def test_a_broken_accelerator_is_not_passed_over(install, backend, cause):
    install(backend)
    with pytest.raises(PlatformUnavailable, match=f"(?s){cause}.*HYPER_PARALLEL_PLATFORM=cpu"):
        get_platform()
    assert get_platform("cpu").name == lookup.platform_for("cpu").name == "cpu"


def test_an_absent_or_unknown_one_is_an_error(install):
    install("Absent")
    with pytest.raises(PlatformUnavailable, match="no such card"):
        get_platform("absent")
    with pytest.raises(PlatformUnavailable, match="no platform 'gpu'. Choose from: absent, cpu, sim"):
        get_platform("gpu")


def test_a_name_beats_checking_which_beats_the_variable(install, monkeypatch):
    install("Working")
    monkeypatch.setenv("HYPER_PARALLEL_PLATFORM", " CPU\n")
    assert get_platform().name == "cpu"
    with get_platform("sim").checking():
        assert (get_platform().name, get_platform("working").name) == ("sim", "working")
    assert get_platform().name == "cpu"


def test_tensors_find_the_platform_of_their_device(install):
    install("Working")
    assert [lookup.platform_for(device).name for device in ("cpu", "meta")] == ["cpu", "working"]
    with pytest.raises(PlatformUnavailable, match="No platform drives 'xla'"):
        lookup.platform_for("xla")


def test_npu_means_ascend(monkeypatch):
    monkeypatch.setattr(lookup, "_load", lambda name: name)
    assert get_platform("NPU") == "ascend"
