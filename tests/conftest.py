"""The cpu leg runs every test, in two parts: the quick ones, and with `--slow` those marked `slow`.

Each other leg runs those marked `every_platform`, under its checks.
"""

import gc
import os
import re
import signal

import pytest

from benchmarks.harness import is_another_package
from hyper_parallel.platform import PlatformUnavailable
from tests.legs import VARIABLE, leg_platform, platform_of_leg

# They need other people's libraries, and run only when named, as `make test-clients` does.
collect_ignore = ["clients"]


@pytest.fixture
def work(tmp_path):
    # Tests of the library alone need not import the trainer.
    from tests.train.runs import Workspace

    return Workspace(tmp_path)


def pytest_addoption(parser):
    parser.addoption("--platform", help=f"cpu, sim, cuda or ascend (default: ${VARIABLE}, else cpu)")
    parser.addoption("--slow", action="store_true", help="run the slow tests, in place of the quick ones")
    parser.addoption("--need-hardware", action="store_true", help="fail rather than simulate the platform")
    parser.addoption("--installed-only", action="store_true", help="skip the tests that lack a package")


def pytest_configure(config):
    leg = config.getoption("--platform") or os.environ.get(VARIABLE) or "cpu"
    try:
        os.environ[VARIABLE] = platform_of_leg(leg, config.getoption("--need-hardware")).name
    except PlatformUnavailable as error:
        raise pytest.UsageError(str(error)) from None
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        # Ranks would inherit that from nohup, and tests send them the signal. A handler is not inherited.
        signal.signal(signal.SIGHUP, lambda *_: None)
    # Tests start up to 8 ranks, whatever the host has.
    os.environ.setdefault("HYPER_PARALLEL_SHARE_GPUS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import lives until the end, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if leg_platform().name != "cpu":
            return bool(item.get_closest_marker("every_platform"))
        return bool(item.get_closest_marker("slow")) == config.getoption("--slow")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def _skip_if_a_package_is_missing(node, report):
    missing = re.search(r"ModuleNotFoundError: No module named '([\w.]+)'", report.longreprtext)
    if node.config.getoption("--installed-only") and missing and is_another_package(missing[1]):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {missing[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_if_a_package_is_missing(collector, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skip_if_a_package_is_missing(item, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not item.get_closest_marker("every_platform"):
        return (yield)
    with leg_platform().checking():
        return (yield)


def pytest_terminal_summary(terminalreporter):
    name = leg_platform().name
    where = "SIMULATED, on the CPU" if name.startswith("sim") else f"on {leg_platform().describe()['device']}"
    terminalreporter.write_line(f"platform {name}: {where}")
