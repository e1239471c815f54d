"""The `data` section."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from hyper_parallel.train.settings.by_step import by_step, phases, value_after
from hyper_parallel.train.settings.section import (
    BelowOne,
    Conflict,
    FilePath,
    Items,
    NonNegative,
    Positive,
    Section,
    Size,
)


@dataclass(frozen=True)
class Origin:
    """The path or hub name of one data source, and the config `key` under which it was given."""

    key: str
    path: str | None
    hf: str | None = None
    subset: str | None = None
    split: str | None = None
    weight: float | dict[int, float] = field(default=1.0, compare=False)
    token_dtype: str | None = None
    validates: bool = False
    has_validation_split: bool = False
    """Whether `data.validation_split` names a split of this same data set."""

    @property
    def name(self) -> str:
        name = self.hf or self.path or "the help topics of Python"
        return ":".join(filter(None, (name, self.subset, self.split)))


class _Located(Section):
    path: FilePath | None = None
    """A file, a folder or a glob. Without it, the text of Python's own help topics."""
    hf: str | None = None
    """A data set on the Hugging Face hub, in place of `path`."""
    subset: str | None = None
    """The subset of that data set, or of a downloaded one in `path`."""
    split: str | None = None
    """The split to train on. By default `train`."""

    @model_validator(mode="after")
    def _one_place(self) -> _Located:
        if self.path and self.hf:
            raise Conflict("hf", "give `path` or `hf`, not both.")
        if (self.subset or self.split) and not (self.path or self.hf):
            raise Conflict(
                "split" if self.split else "subset",
                "a subset or split needs `path` or `hf`. Set one of them to the data set, or remove "
                "`subset` and `split`.",
            )
        return self


_Weight = Annotated[Positive, Field(allow_inf_nan=False)]
_WeightOrZero = Annotated[NonNegative, Field(allow_inf_nan=False)]


class MixedSource(_Located):
    weight: Annotated[float | dict[int, float], by_step(_Weight, _WeightOrZero)] = 1.0
    token_dtype: Literal["uint16", "uint32"] | None = None


class DataConfig(_Located):
    mix: Items[MixedSource] = ()
    """Several sources in place of one: a list of `{path, weight}`, each with an optional `token_dtype`.
    A weight is a share of the sequences. `{0: 3, 9000: 1}` changes it once 9,000 steps are done."""
    seq_len: Annotated[Size, Field(le=2**24)] = 128
    """Tokens in a sequence."""
    packing: bool = True
    """Fill sequences with several documents. If false, each starts a new sequence."""
    isolate_documents: Literal["auto"] | bool = "auto"
    """Keep the documents of a sequence from attending to each other. `auto`: all but plain text."""
    shuffle: bool = True
    """Visit the sequences in an order drawn from `seed`, a new one for each pass."""
    validation_fraction: BelowOne = 0.02
    """The share of the data, from the end of each file, that is held out."""
    validation_path: FilePath | None = None
    """Files to validate on, in place of a share of `data.path`."""
    validation_split: str | None = None
    """The split to validate on: of `validation_path`, or else of the data set that is trained on."""
    text_field: str = "text"
    """The field of a row that holds its text."""
    messages_field: str = "messages"
    """The field of a row that holds its chat messages."""
    encoding: str = "utf-8"
    """The encoding of text, JSON and CSV files. UTF-16 and UTF-32 are recognised without it."""
    token_dtype: Literal["uint16", "uint32"] = "uint16"
    """How token files without a header or an index store a token, little-endian."""
    cache_dir: FilePath | None = None
    """Where tokenised data is kept. By default `hyper_parallel/tokens` in `$XDG_CACHE_HOME` or `~/.cache`."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except (LookupError, UnicodeError):
            raise ValueError("must be an encoding that Python knows, such as utf-8 or cp1252") from None
        return name

    @model_validator(mode="after")
    def _check(self) -> DataConfig:
        if self.mix and (self.path or self.hf):
            raise Conflict("mix", "give data.mix or one source, not both. Unset data.path and data.hf.")
        if not all(source.path or source.hf for source in self.mix):
            raise Conflict("mix", "each source of data.mix needs a `path` or `hf`.")
        if len({origin.name for origin in self.origins()}) < len(self.mix):
            raise Conflict("mix", "data.mix lists a source twice. List it once, with the sum of the weights.")
        for done in sorted({done for source in self.mix for done in phases(source.weight)}):
            if not any(value_after(source.weight, done) for source in self.mix):
                raise Conflict("mix", f"all weights of data.mix are 0 after {done:,} steps. Raise one.")
        if self.validation_split and not (self.validation_path or self.path or self.hf):
            raise Conflict(
                "validation_split",
                "data.validation_split needs a data set to take it from. Set data.hf, data.path or "
                "data.validation_path, or remove data.validation_split.",
            )
        return self

    def origins(self) -> list[Origin]:
        mixed = [
            Origin("data.mix", s.path, s.hf, s.subset, s.split, s.weight, s.token_dtype) for s in self.mix
        ]
        key, is_split = (
            "data.hf" if self.hf else "data.path",
            bool(self.validation_split and not self.validation_path),
        )
        return mixed or [
            Origin(key, self.path, self.hf, self.subset, self.split, has_validation_split=is_split)
        ]

    def validation_origin(self) -> Origin | None:
        if self.validation_path:
            return Origin(
                "data.validation_path", self.validation_path, split=self.validation_split, validates=True
            )
        if self.validation_split:
            return Origin("data.validation_split", self.path, self.hf, self.subset, self.validation_split)
        return None
