"""Reaching transformers and the Hugging Face hub, with their failures as short messages."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hyper_parallel.train.data.tokenizer import HfTokenizer
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.models.config import ModelConfig

NEEDS_TRANSFORMERS = "model.hf and model.tokenizer need transformers: pip install 'transformers>=5' jinja2"


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise TrainError(NEEDS_TRANSFORMERS) from error
    if os.environ.get("RANK", "0") != "0":
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    return transformers


@contextmanager
def loading(what: str, name: str, fix: str = "") -> Iterator[None]:
    """Turn any error of the hub, a tokenizer or a config class into a short `TrainError` about `what`."""
    if os.path.isabs(name) and not os.path.isdir(name):
        raise TrainError(f"Cannot load the {what}: there is no folder {name}.")
    try:
        yield
    except TrainError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise TrainError(
                f"{name} comes with its own Python code. If you trust it, set model.trust_remote_code=true."
            ) from error
        cause = str(error).strip().split("\n")[0][:400].rstrip(".")
        raise TrainError(f"Cannot load the {what} of {name}: {cause}. {fix}".rstrip()) from error


def load_tokenizer(config: ModelConfig) -> HfTokenizer:
    name = config.tokenizer or config.hf or ""
    fix = "Set model.tokenizer to a hub name, a folder, or `bytes`."
    revision = None if config.tokenizer else config.revision
    with loading("tokenizer", name, fix):
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(
            name,
            revision=revision,
            trust_remote_code=config.trust_remote_code,
        )
    # Without tokenizer files, transformers makes one that knows the special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise TrainError(f"{name} has no tokenizer. {fix}")
    with loading("generation config", name):
        generation = find_file(name, revision, "generation_config.json")
        return HfTokenizer(
            tokenizer, stop_tokens_in(json.loads(generation.read_bytes()) if generation else {})
        )


def stop_tokens_in(config: dict[str, Any]) -> list[int]:
    given = config.get("eos_token_id")
    return [given] if isinstance(given, int) else list(given or ())


def list_files(name: str, revision: str | None, is_wanted: Callable[[str], bool]) -> dict[str, Path]:
    """Download the wanted files of a model, and map their names to paths. Offline, list the cached ones."""
    from huggingface_hub import hf_hub_download, list_repo_files

    root = Path(name)
    if not root.is_dir():
        root = (find_file(name, revision, "config.json") or root).parent
        try:
            listed = list_repo_files(name, revision=revision)
        except Exception as error:
            listed, cause = [], type(error).__name__
            warnings.warn(
                f"Cannot list {name} ({cause}). An export gets its cached files only.", stacklevel=1
            )
        for filename in filter(is_wanted, listed):
            hf_hub_download(name, filename, revision=revision)
    found = {file.relative_to(root).as_posix(): file for file in (*root.glob("*"), *root.glob("*/*"))}
    return {filename: file for filename, file in found.items() if is_wanted(filename) and file.is_file()}


def find_file(name: str, revision: str | None, filename: str) -> Path | None:
    """Return the path of a model's file, which is downloaded if need be, or None if it has no such file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    if os.path.isdir(name):
        return Path(name, filename) if Path(name, filename).is_file() else None
    try:
        return Path(hf_hub_download(name, filename, revision=revision))
    except EntryNotFoundError:
        return None
