"""Run a release's own code, and keep what it stores: `python -m tests.promises.record COMMIT`.

Each run is cut back to its checkpoint of step 2, as if it had been killed in step 4. The metrics of all its
five steps stay in `unbroken.jsonl`. In the archive, the folder in which they were made is called `/moved`.
"""

import gzip
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import numpy as np
import yaml

_HERE = Path(__file__).parent
MOVED = "/moved"
_COMMON = """
model: {dim: 4, layers: 1, heads: 2}
data: {seq_len: 16, validation_fraction: 0.1, cache_dir: cache}
precision: {param: fp32}
optimizer: {lr: 0.05, newton_schulz: {dtype: fp32}}
schedule: {name: cosine, warmup_steps: 1}
train: {steps: 5, global_batch_size: 8}
validation: {every: 2, sequences: 4}
checkpoint: {every: 2}
sample: {tokens: 0}
"""
_MIX = "mix: [{path: /moved/data/text.txt, weight: 1}, {path: /moved/data/TOKENS, weight: 2}]"
_ISOLATED = f"data: {{isolate_documents: true, {_MIX}}}"
# Each run's ranks and settings. Its `model` replaces the common one, and its other sections add to them.
RUNS = {
    "tokens": (2, _ISOLATED.replace("TOKENS", "plain.bin")),
    "tokens_with_header": (
        1,
        "model: {factory: 'tests.promises.stored_models:Folded', vocab_size: 65536}\n"
        + _ISOLATED.replace("TOKENS", "header.bin"),
    ),
    "second_stage": (
        2,
        "checkpoint: {init_from: /moved/tokens/run}\n" + _ISOLATED.replace("TOKENS", "plain.bin"),
    ),
    "replicas": (
        2,
        "parallel: {replicate: 2}\noptimizer: {name: adamw}\n"
        + f"data: {{{_MIX}}}".replace("TOKENS", "plain.npy"),
    ),
    "chats": (
        1,
        "model: {hf: /moved/llama, lora: {rank: 2}}\n"
        "optimizer: {normuon: true}\n"
        "data: {path: /moved/data/chats.jsonl, seq_len: 48}",
    ),
    "experts": (
        2,
        "model: {hf: /moved/qwen3_moe, pretrained: false, tokenizer: bytes}\n"
        "parallel: {expert: 2}\n"
        "optimizer: {dion2: {fraction: 0.5}}\n"
        "data: {path: /moved/data/rows.csv}",
    ),
}
EXPORTED = ("replicas", "chats", "experts")
PLAN = "configs/llama_8b.yaml", "--world-size=64", "--device=h100", "--json"


def _write_data(folder):
    folder.mkdir()
    lines = [f"{a} times {b} is {a * b}." for a in range(2, 9) for b in range(2, 9)]
    (folder / "text.txt").write_text("\n".join(lines))
    (folder / "rows.csv").write_text(
        "\n".join(["text", *(line[: 5 + n % 9] for n, line in enumerate(lines))])
    )
    halves = (line.split(" is ") for line in lines)
    chats = ([{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in halves)
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    tokens = np.random.default_rng(0).integers(40, size=700).astype("<u2")
    np.save(folder / "plain.npy", tokens)
    (folder / "plain.bin").write_bytes(tokens.tobytes())
    # The header of llm.c's files: a magic number, a version and the number of tokens, in 256 integers.
    header = np.array([20240520, 1, len(tokens)] + [0] * 253, "<i4")
    (folder / "header.bin").write_bytes(header.tobytes() + tokens.tobytes())


def _write_models(folder):
    import transformers

    from tests.train.tiny_hf import CHAT_TEMPLATE, tiny_model, tiny_tokenizer

    sizes = {"hidden_size": 4, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
    tiny_model("llama", **sizes).save_pretrained(folder / "llama")
    tiny_tokenizer(CHAT_TEMPLATE).save_pretrained(folder / "llama")
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "vocab_size": 257}
    config = transformers.AutoConfig.for_model("qwen3_moe", tie_word_embeddings=True, **sizes, **experts)
    config.save_pretrained(folder / "qwen3_moe")


def _record_run(python, folder, name):
    ranks, settings = RUNS[name]
    config, own = yaml.safe_load(_COMMON), yaml.safe_load(settings.replace(MOVED, str(folder)))
    config |= {key: value if key == "model" else config.get(key, {}) | value for key, value in own.items()}
    (folder / name).mkdir()
    (folder / name / "config.yaml").write_text(yaml.safe_dump(config))
    run = folder / name / "run"
    python("-m", "hyper_parallel", "train", f"{name}/config.yaml", f"--nproc={ranks}", f"output_dir={run}")
    metrics = shutil.copy(run / "metrics.jsonl", folder / name / "unbroken.jsonl")
    (run / "metrics.jsonl").write_text("".join(metrics.read_text().splitlines(keepends=True)[:3]))
    (run / "loss.svg").unlink()
    for later in sorted(run.glob("checkpoints/step-*"))[1:]:
        shutil.rmtree(later)
    if name in EXPORTED:
        python("-m", "hyper_parallel", "export", run, "export")
        shutil.move(folder / "export/model.safetensors", folder / name / "exported.safetensors")
        shutil.rmtree(folder / "export")


def _record_trainer(python, folder):
    torchrun = "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    python("-m", *torchrun, "-m", "tests.promises.trainer_script", "trainer")
    shutil.move(folder / "trainer/checkpoint-4/trainer_state.json", folder / "trainer/unbroken.json")
    shutil.rmtree(folder / "trainer/checkpoint-4")


def pack(folder, archive, made_in):
    """Write an archive that has no time, no owner, and no path of the machine on which it was made."""
    with gzip.GzipFile(archive, "wb", mtime=0) as packed, tarfile.open(fileobj=packed, mode="w") as tar:
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            content = file.read_bytes()
            if file.suffix in (".yaml", ".json", ".jsonl"):
                content = content.replace(bytes(made_in), MOVED.encode())
            if file.name == "manifest.json":
                content = _with_its_checksum(json.loads(content))
            assert bytes(made_in) not in content and sys.prefix.encode() not in content, file
            entry = tarfile.TarInfo(str(file.relative_to(folder)))
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def _with_its_checksum(manifest):
    """A manifest has paths, and a checksum of itself."""
    del manifest["checksum"]
    checksum = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    return json.dumps(manifest | {"checksum": f"{checksum:08x}"}, indent=1).encode()


def record(commit, code, folder):
    def extract(into, *paths):
        files = subprocess.check_output(["git", "archive", commit, *paths], cwd=_HERE.parents[1])
        subprocess.run(["tar", "x"], input=files, cwd=into, check=True)

    def python(*words):
        paths = {"PYTHONPATH": os.pathsep.join(map(str, (code, code / "platforms", _HERE.parents[1])))}
        return subprocess.check_output(
            [sys.executable, *words], cwd=folder, env=os.environ | paths, text=True
        )

    extract(code, "hyper_parallel", "platforms")
    extract(folder, "examples", "configs")
    assert python("-c", "import hyper_parallel; print(hyper_parallel.__file__)").startswith(str(code))
    (_HERE / f"surfaces/{commit}.json").write_text(python("-m", "tests.promises.surface"))
    (folder / "plan.json").write_text(python("-m", "hyper_parallel", "plan", *PLAN))
    _write_data(folder / "data")
    _write_models(folder)
    for name in RUNS:
        _record_run(python, folder, name)
    _record_trainer(python, folder)
    shutil.rmtree(folder / "cache")
    pack(folder, _HERE / f"releases/{commit}.tar.gz", folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as code, tempfile.TemporaryDirectory() as folder:
        record(sys.argv[1], Path(code).resolve(), Path(folder).resolve())
