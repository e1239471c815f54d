"""The legs of the CI matrix: which platform the tests run on.

`pytest --platform LEG` chooses one, and passes it to ranks and subprocesses as HYPER_PARALLEL_PLATFORM.
"""

import os

from hyper_parallel import get_platform
from hyper_parallel.platform import PlatformBroken, PlatformUnavailable

VARIABLE = "HYPER_PARALLEL_PLATFORM"
_STAND_INS = {"cuda": "sim-cuda", "ascend": "sim-ascend", "npu": "sim-ascend"}


def leg_platform():
    """The platform of this leg."""
    return get_platform(os.environ.get(VARIABLE) or "cpu")


def is_looped_over_gloo(buffer):
    """Whether ranks share a device. gloo cannot coalesce its buffers, so one launch is a loop there."""
    return not buffer.is_cpu and leg_platform().process_group_backend.endswith(":gloo")


def platform_of_leg(leg, need_hardware=False):
    """The hardware where there is some, else its stand-in. Hardware that is here but broken is an error."""
    try:
        return get_platform(leg)
    except PlatformUnavailable as error:
        if need_hardware or isinstance(error, PlatformBroken) or leg not in _STAND_INS:
            raise
        return get_platform(_STAND_INS[leg])
