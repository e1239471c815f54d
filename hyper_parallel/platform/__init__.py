"""The interface between the core and a device: streams, events, collectives, dtype sizes, capabilities."""

from hyper_parallel.platform.accelerator import AcceleratorPlatform
from hyper_parallel.platform.attention_kernel import AttentionKernel
from hyper_parallel.platform.attention_tiles import AttentionPattern
from hyper_parallel.platform.capabilities import Capabilities
from hyper_parallel.platform.collectives import Collectives, Handle, Reduction
from hyper_parallel.platform.interface import Event, Platform, PlatformBroken, PlatformUnavailable, Stream
from hyper_parallel.platform.kernels import Kernels, OptionalProducts
from hyper_parallel.platform.lookup import get_platform

__all__ = [
    "AcceleratorPlatform",
    "AttentionKernel",
    "AttentionPattern",
    "Capabilities",
    "Collectives",
    "Event",
    "Handle",
    "Kernels",
    "OptionalProducts",
    "Platform",
    "PlatformBroken",
    "PlatformUnavailable",
    "Reduction",
    "Stream",
    "get_platform",
]
