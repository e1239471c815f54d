"""The programs of `examples/`, as they are today and as each release had them."""

import tarfile
from pathlib import Path

import pytest

_HERE = Path(__file__).parent


def versions_of(path):
    """Parametrise a test by `source`: each different text that the file has had, so that none runs twice."""
    names = {(_HERE.parents[1] / path).read_text(): ["today"]}
    for archive in sorted(_HERE.glob("releases/*.tar.gz")):
        with tarfile.open(archive) as files:
            if path in files.getnames():
                names.setdefault(files.extractfile(path).read().decode(), []).append(archive.name[:7])
    return pytest.mark.parametrize("source", names, ids=["=".join(each) for each in names.values()])
