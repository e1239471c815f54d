import shutil
from pathlib import Path

import pytest


@pytest.fixture
def unpack(tmp_path):
    """Unpacks an archive of `releases/`, and returns its folder."""

    def unpack(name):
        shutil.unpack_archive(
            Path(__file__).parent / f"releases/{name}.tar.gz", tmp_path / "old", filter="data"
        )
        return tmp_path / "old"

    return unpack
