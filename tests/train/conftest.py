import pytest


@pytest.fixture
def read(tmp_path):
    # pytest imports this file even where only the library's tests can run.
    import numpy as np

    from hyper_parallel.train.data.config import DataConfig
    from hyper_parallel.train.data.corpus import open_corpus
    from hyper_parallel.train.data.tokenizer import ByteTokenizer

    def read(files, path=None, tokenizer=None, said=None, seed=0, **settings):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, np.ndarray):
                np.save(tmp_path / name, content)
            else:
                (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        settings = {"seq_len": 8, "validation_fraction": 0, "cache_dir": str(tmp_path / "cache")} | settings
        config = DataConfig(path=str(tmp_path / (path or next(iter(files)))), **settings)
        tokenizer = tokenizer or ByteTokenizer()
        return open_corpus(
            config, tokenizer, tokenizer.vocab_size, seed, ([] if said is None else said).append
        )

    return read
