"""`python -m tests.second_device.build FOLDER`. With FOLDER on PYTHONPATH, `second` is then a platform."""

import os
import subprocess
import sys
from pathlib import Path

import torch

LIBRARY = "libsecond_device.so"


def build(folder):
    info, of_torch = folder / "second_device-0.dist-info", Path(torch.__file__).parent
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: second-device\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "[hyper_parallel.platforms]\nsecond = tests.second_device.runtime:SecondPlatform\n"
    )
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", f"-I{of_torch}/include"]
    linking = [f"-L{of_torch}/lib", f"-Wl,-rpath,{of_torch}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run(
        [*compiler, Path(__file__).with_name("device.cpp"), *linking, "-o", folder / LIBRARY], check=True
    )


if __name__ == "__main__":
    build(Path(sys.argv[1]))
