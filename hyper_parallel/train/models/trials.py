"""The trials at start-up, which prove on a stand-in for the model what the run relies on.

The right logits of a row are those of the model as it came, on that row alone and unpadded. Each way to call
it is tried, the fastest first, until one gives those. No trial communicates, so none leaves a rank waiting.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import astuple, dataclass, fields, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from hyper_parallel.hsdp.init import find_blocks
from hyper_parallel.platform.attention.documents import Documents
from hyper_parallel.train.errors import ConfigError, TrainError
from hyper_parallel.train.models.abilities import Abilities, Needs, find_head
from hyper_parallel.train.models.attention import AttentionWatch
from hyper_parallel.train.models.loss import in_place_of
from hyper_parallel.train.models.source import ModelSource, TrialCopy
from hyper_parallel.train.models.stand_in import (
    SplitInTurn,
    build_stand_in,
    lower_gains,
    nudging_embeddings,
    tracing_embeddings,
    used_within_split,
)
from hyper_parallel.train.ranks.job import Job

_FP32_ROUNDING = 1e-4
"""The largest error of any token's logits, as a share of their norm."""
_HALF_ROUNDING = 0.1
"""The mean of those errors, for a model that runs in half precision only."""
_MOST_LOWERINGS = 3
_MEETING = "the trials of the model"
_LEAK = "a row's logits depend on the row before it"


def try_model(source: ModelSource, needs: Needs, job: Job, dtype: torch.dtype | None) -> Abilities:
    """Test what the model supports, and raise if it cannot be trained as asked or the ranks disagree."""
    if abilities := source.known_abilities():
        return abilities
    outcome: Abilities | TrainError
    with job.agreement.all_or_none(_MEETING):
        try:
            outcome = run_trials(source, needs, job.platform.device, dtype)
        except TrainError as refusal:
            outcome = refusal

    def unless_refused() -> Abilities:
        if isinstance(outcome, TrainError):
            raise outcome
        return outcome

    abilities = job.on_every_rank(unless_refused)
    if differing := job.agreement.two_that_differ(_MEETING, list(map(bool, astuple(abilities)))):
        ours, theirs = differing.values()
        key = next(f.name for f, a, b in zip(fields(abilities), ours, theirs, strict=True) if a != b)
        found = job.agreement.two_that_differ(_MEETING, getattr(abilities, key))
        told = "; ".join(f"on rank {rank}, {value or 'none'}" for rank, value in found.items())
        raise TrainError(
            f"The trials of {source.name} differ between ranks, in the {key.replace('_', ' ')}: {told}. "
            "Trials are the short test runs that find what the model supports. Give every host the same "
            "packages and files."
        )
    return abilities


def run_trials(
    source: ModelSource, needs: Needs, device: torch.device, dtype: torch.dtype | None
) -> Abilities:
    """Test in this process that the model is causal, and whether it can take packed or padded rows.

    The tests use fp32, or the run's `dtype` if the model fails in fp32.
    """
    with torch.compiler.set_stance("force_eager"), torch.no_grad(), warnings.catch_warnings():
        # The run itself will give any warning that concerns it.
        warnings.simplefilter("ignore")
        return _first_that_runs(source, needs, device, dtype or torch.float32).abilities()


def _first_that_runs(source: ModelSource, needs: Needs, device: torch.device, dtype: torch.dtype) -> _Trials:
    for copy in source.trial_copies(needs.seq_len):
        # On the host, the results do not depend on how a device rounds.
        first = torch.device("cpu") if copy.is_narrow else device
        for place in dict.fromkeys([(first, torch.float32), (device, dtype)]):
            try:
                return _Trials(source.name, copy, needs, *place)
            except Exception as error:
                failure = error.with_traceback(None) if source.config.hf else error
    if isinstance(failure, TrainError) or not source.config.hf:
        raise failure
    raise ConfigError(
        f"model.hf: {source.name} does not run on token ids alone ({_cause(failure)}). The trainer gives a "
        "model only text, so choose a causal language model that needs no other input."
    )


@dataclass(frozen=True)
class _Call:
    """The batch layout and the attention options with which a test calls the model."""

    layout: str
    """How rows fill a sequence: several are `packed`, one is `padded`, or it is `trimmed` to its row."""
    takes_documents: bool = False
    plain: bool = False


class _Texts(NamedTuple):
    """Named test texts, as tokens, and the logits that each should get.

    `second` shares no token with the others. Packed with `short` it leaves padding, and with `rest` none.
    """

    tokens: dict[str, Tensor]
    logits: dict[str, Tensor]


class _Trials:
    """Tests one copy of the model for causality, packing and padding. Creating it raises if it cannot run."""

    def __init__(
        self, name: str, copy: TrialCopy, needs: Needs, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._name, self._copy, self._needs, self._device = name, copy, needs, device
        self._source, self._length, self._is_half = copy.source, copy.length, dtype != torch.float32
        self._model = build_stand_in(self._source.construct, device, dtype).eval()
        self._texts: list[_Texts] = []
        self._calls: set[tuple[int, bool]] = set()
        self._needs_whole_sequences = False
        self._sees_later_tokens = self._gradient_from_later_tokens()
        for _ in range(_MOST_LOWERINGS):
            if not self._is_chaotic():
                break
            lower_gains(self._model)
            self._texts.clear()

    def abilities(self) -> Abilities:
        if self._sees_later_tokens:
            raise self._not_causal()
        self._check_tensor_split()
        if not (self._source.rules.isolates_documents or self._needs.split):
            obstacle = self._padding_obstacle(self._fault(_Call("padded")))
            found = Abilities(attention_obstacle="the run began with that", padding_obstacle=obstacle)
        else:
            found = self._fastest_right_call()
        return replace(
            found,
            returns_heads_output=self._source.rules.chunks_the_loss and self._returns_heads_output(),
            needs_whole_sequences=self._needs_whole_sequences,
        )

    def _check_tensor_split(self) -> None:
        split, tokens = self._needs.tensor, self._draw(0)[0][None]
        if split and (names := used_within_split(self._model, split, lambda: self._logits(tokens))):
            raise ConfigError(
                f"parallel.tensor: {self._name} uses {names[-1]} between its split layers, and its plan does "
                "not say so. Each rank would get only a part of that gradient. Set parallel.tensor=1."
            )

    def _fastest_right_call(self) -> Abilities:
        needs, known = self._needs, self._source.attention_obstacle(self._model)
        faults: dict[str, str] = {}
        for layout in ("packed", "padded", "trimmed")[not needs.isolation : 3 - needs.split]:
            if layout == "trimmed":
                self._padding_obstacle(faults["padded"])
            found = Abilities(packing_obstacle=faults.get("packed"), padding_obstacle=faults.get("padded"))
            obstacle = known
            if needs.split or not known:
                if (obstacle := self._fault(_Call(layout, takes_documents=True))) is None:
                    calls = tuple(sorted(self._calls))
                    return replace(
                        found, takes_documents=True, attention_obstacle=known, attention_calls=calls
                    )
                faults[layout], obstacle = obstacle, f"with another attention {obstacle}"
            if needs.split or faults.get(layout) == _LEAK:
                continue
            found = replace(found, attention_obstacle=obstacle)
            may_skip = layout != "packed" and self._source.searches_for_documents
            if may_skip and self._fault(_Call(layout, plain=True)) is None:
                return replace(found, skips_search_for_documents=True)
            if layout == "trimmed" or (fault := self._fault(_Call(layout))) is None:
                return found
            faults[layout] = fault
        raise ConfigError(
            f"parallel.context: the sequences of {self._name} cannot be split, since then "
            f"{faults['padded']}. Set it to 1."
        )

    def _padding_obstacle(self, fault: str | None) -> str | None:
        """Return `fault`, the reason why padding fails, or raise if it fails as the model is not causal.

        The gradient test of causality misses a model that reads later tokens by a path without a gradient.
        """
        if fault and all(map(self._changes_with_later_tokens, range(2))):
            raise self._not_causal()
        return fault

    def _not_causal(self) -> ConfigError:
        key = "model.hf" if self._source.config.hf else "model.factory"
        return ConfigError(
            f"{key}: {self._name} is not causal: its logits depend on later tokens, so it would learn to "
            "copy them. Choose a causal language model" + self._source.causality_advice() + "."
        )

    def _fault(self, call: _Call) -> str | None:
        """Say why a row does not get its right logits from `call`, or return None if each does."""
        if self._copy.uncrossed and call.layout != "trimmed":
            return f"no trial can cross its {self._copy.uncrossed[0]}"
        try:
            # Rounding may send a token to another expert, but hardly with two sets of texts.
            for attempt in range(2):
                fault, is_certain = self._compare(call, self._texts_of(attempt))
                if is_certain:
                    break
        except Exception as error:
            return f"the model fails ({_cause(error)})"
        return fault

    def _compare(self, call: _Call, texts: _Texts) -> tuple[str | None, bool]:
        """Return what is wrong with the logits of `texts` under `call`, or None, and whether that is certain.

        It is uncertain if rounding may be the cause.
        """
        rows = {
            "packed": [["short", "second"], ["second", "rest"], ["full"]],
            "padded": [["short"], ["second"], ["full"]],
            "trimmed": [["full"]],
        }[call.layout]
        tokens, positions, bounds, places = self._lay_out(rows, texts)
        with (
            tracing_embeddings(self._model, tokens)
            if call.layout == "packed"
            else nullcontext() as sources_of
        ):
            logits, obstacle = self._call(call, tokens, positions, bounds)
            if obstacle:
                return obstacle, True
            if sources_of and not _is_among(sources_of(logits[places[1][1]]), texts.tokens["second"]):
                return _LEAK, True
        found = torch.cat([logits[place] for _, place in places])
        if not self._is_close(found, torch.cat([texts.logits[name] for name, _ in places])):
            return "a row's logits are not those that it has alone", False
        return None, True

    def _lay_out(
        self, rows: list[list[str]], texts: _Texts
    ) -> tuple[Tensor, Tensor, list[int], list[tuple[str, tuple[int, slice]]]]:
        """Make a batch as the run would: tokens, positions and documents' bounds, and each text's place."""
        length, places, bounds = self._length, [], {len(rows) * self._length}
        tokens, positions = torch.zeros(2, len(rows), length, dtype=torch.int64)
        for number, names in enumerate(rows):
            starts = list(accumulate((len(texts.tokens[name]) for name in names), initial=0))
            for name, start, end in zip(names, starts, starts[1:], strict=False):
                tokens[number, start:end] = texts.tokens[name]
                positions[number, start:] = torch.arange(length - start)
                places.append((name, (number, slice(start, end))))
            bounds |= {number * length + start for start in starts}
        return tokens, positions, sorted(bounds), places

    def _call(
        self, call: _Call, tokens: Tensor, positions: Tensor, bounds: list[int]
    ) -> tuple[Tensor, str | None]:
        """Return the logits, and why per-document attention could not replace the model's, or else None."""
        given = positions if call.layout == "packed" else None
        if not call.takes_documents:
            return self._logits(tokens, given, call.plain), None
        documents = Documents(bounds, self._device) if self._needs.documents else None
        split = SplitInTurn() if self._needs.split else None
        with self._document_attention(split), AttentionWatch() as watch:
            if split:
                logits = split.joined(lambda: self._logits(tokens, given, False, documents, split.size))
            else:
                logits = self._logits(tokens, given, False, documents)
        self._calls = watch.calls
        return logits, None if split else watch.obstacle

    @contextmanager
    def _document_attention(self, split: SplitInTurn | None) -> Iterator[None]:
        undo = self._source.use_document_attention(self._model, split.as_split() if split else None)
        try:
            yield
        finally:
            assert undo is not None
            undo()

    def _logits(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        plain: bool = False,
        documents: Documents | None = None,
        parts: int = 1,
    ) -> Tensor:
        torch.manual_seed(0)  # Some models draw numbers even without dropout.
        positions = None if positions is None else positions.to(self._device)
        return self._source.logits(self._model, tokens.to(self._device), positions, plain, documents, parts)

    def _is_close(self, found: Tensor, right: Tensor, margin: int = 1) -> bool:
        found, right = (each.detach().cpu().float().nan_to_num(neginf=0.0) for each in (found, right))
        errors = margin * (found - right).norm(dim=-1) / right.norm(dim=-1).clamp(min=1e-30)
        return bool(errors.mean() <= _HALF_ROUNDING if self._is_half else errors.max() <= _FP32_ROUNDING)

    def _is_chaotic(self) -> bool:
        """Whether the model amplifies rounding so much that a comparison of logits would fail by it."""
        texts = self._texts_of(0)
        with nudging_embeddings(self._model):
            return not self._is_close(self._alone(texts.tokens["full"]), texts.logits["full"], margin=3)

    def _draw(self, seed: int) -> tuple[Tensor, Tensor]:
        """Draw two rows with no token in common. They avoid the lowest ids, which are often special."""
        size, generator = self._source.vocab_size, torch.Generator().manual_seed(seed)
        ranges = (size // 4, size // 2), (size // 2, size - size // 4)
        first, second = (
            torch.randint(a, max(b, a + 1), (self._length,), generator=generator) for a, b in ranges
        )
        return first, second

    def _texts_of(self, attempt: int) -> _Texts:
        if attempt == len(self._texts):
            full, other = self._draw(attempt)
            short = min(3, self._length // 2)
            tokens = {
                "full": full,
                "short": full[:short],
                "second": other[: max(1, self._length - short - 2)],
            }
            if self._needs.isolation:
                tokens["rest"] = full[: self._length - len(tokens["second"])]
            self._texts.append(_Texts(tokens, {name: self._alone(row) for name, row in tokens.items()}))
        return self._texts[attempt]

    def _alone(self, row: Tensor) -> Tensor:
        if len(row) < self._length:
            with suppress(Exception):
                return self._logits(row[None])[0]
            self._needs_whole_sequences = True
        # If a model takes only whole sequences, a short row's right logits are those with padding.
        return self._logits(torch.nn.functional.pad(row, (0, self._length - len(row)))[None])[0, : len(row)]

    def _mixed_rows(self, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return sequences that switch from one text to another, the mask of the first text, and that text.

        They switch at odd positions, so as not to fall on a boundary of chunked attention.
        """
        early, late = self._draw(seed)
        cuts = torch.tensor([1, self._length // 2 | 1, self._length - 1]).clamp(min=1)
        is_early = torch.arange(self._length) < cuts[:, None]
        return torch.where(is_early, early, late), is_early, early

    def _gradient_from_later_tokens(self) -> bool:
        """Whether any logit has a gradient from a later token, in train mode, where batch norms leak too."""
        tokens, is_early, early = self._mixed_rows(0)
        with tracing_embeddings(self._model.train(), tokens) as sources_of:
            sources = sources_of(self._logits(tokens) * is_early[..., None].to(self._device))
        self._model.eval()
        return not _is_among(sources, early)

    def _changes_with_later_tokens(self, seed: int) -> bool:
        tokens, is_early, early = self._mixed_rows(seed)
        found, right = (
            self._logits(each).cpu()[is_early] for each in (tokens, early.expand_as(tokens).clone())
        )
        return not self._is_close(found, right)

    def _returns_heads_output(self) -> bool:
        """Whether the model returns its head's output unchanged, so that the chunked loss can replace it."""
        blocks = find_blocks(self._model, self._source.config.blocks)
        if (head := find_head(self._model, self._source.vocab_size, blocks)) is None:
            return False
        tokens = self._texts_of(0).tokens["full"][None].to(self._device)
        marks = torch.linspace(-1000.123, 1000.123, head.out_features).to(self._device)
        inputs: list[torch.Size] = []

        def gives(marked: Tensor) -> bool:
            def stand_in(hidden: Tensor) -> Tensor:
                inputs.append(hidden.shape)
                return marked.clone()

            with in_place_of(head, stand_in):
                return torch.equal(self._source.output(self._model, tokens), marked)

        with suppress(Exception):
            is_handed_on = gives(marks.view(1, 1, -1)) and gives(marks[:1].view(1, 1, 1))
            return is_handed_on and inputs == [(*tokens.shape, head.in_features)] * 2
        return False


def _is_among(tokens: Tensor, allowed: Tensor) -> bool:
    return bool(torch.isin(tokens, allowed).all())


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0][:300].rstrip(".")
