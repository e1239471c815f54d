import functools
import os

import pytest

# Hugging Face's libraries read this when they are imported, here and on the ranks.
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives the folder of a tiny model of a family."""
    from tests.train.tiny_hf import save_tiny_model

    return functools.cache(lambda family: save_tiny_model(tmp_path_factory.mktemp(family), family))
