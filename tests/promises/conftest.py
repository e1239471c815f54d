import shutil
from pathlib import Path

import pytest


@pytest.fixture
def unpack(tmp_path):
    def unpack(name, version=1):
        archive = Path(__file__).with_name(f"version_{version}_{name}.tar.gz")
        shutil.unpack_archive(archive, tmp_path / "old", filter="data")
        return tmp_path / "old"

    return unpack
