"""What each format version of a run's folder does. A run goes on under the version that it began with."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

FORMAT_VERSION = 4
"""The newest version of the folder's layout, the rows of `metrics.jsonl`, and the rules below."""


@dataclass(frozen=True)
class _Since:
    """A rule that holds from one format version on."""

    version: int

    def __get__(self, rules: Rules, owner: type) -> bool:
        return rules.version >= self.version


@dataclass(frozen=True)
class Rules:
    """How a config becomes a run. Code asks for a rule by its name, and never compares versions."""

    version: int = FORMAT_VERSION
    today: datetime = datetime(2025, 1, 1)
    """The date that chat templates print. Tokens must not depend on the clock."""

    fixes_the_date = _Since(2)
    """Chat templates print a fixed date. Before, they printed the day on which the run began."""
    reads_data_sets = _Since(2)
    """Tables, JSON arrays, splits and cards are understood, and a broken link is an error."""
    reads_all_row_forms = _Since(2)
    """Rows may have masks, prompts and tools, and chats are masked by their template's prompts."""
    frames_documents_once = _Since(2)
    """A text that has its start or end token already does not get another."""
    packs_whole_rows = _Since(2)
    """Rows with masks are packed whole, and each file gives its share of the held-out sequences."""
    grows_vocabulary = _Since(2)
    """The embedding grows to hold the tokenizer's tokens."""
    isolates_documents = _Since(2)
    """A Hugging Face model gets our attention over documents, if it passes the trials."""
    chunks_the_loss = _Since(2)
    """The head and the loss are computed for a part of the tokens at a time."""
    balances_experts = _Since(2)
    """A model with experts adds its routers' loss without being asked."""
    freezes_other_towers = _Since(2)
    """The vision and audio parts of a model are not trained."""
    groups_by_use = _Since(2)
    """A new run takes the newest version of `muon_param_groups`. Before, it took version 1."""
    exports_like_the_base = _Since(2)
    """An export has the files and layout of its base model, and stops at the tokens that it learnt."""
    keeps_masked_rows_whole = _Since(3)
    """A row of `input_ids` stays whole even if its mask keeps all. Before, it was joined like text."""
    lets_models_cast = _Since(3)
    """Every model that can casts its own activations. Before, only those with weights in fp32 did."""
    reads_tokens_in_place = _Since(4)
    """Token files are read where they lie, with their headers and indexes. Before, they were copied raw."""
    keeps_splits_apart = _Since(4)
    """No file that is validated on is trained on, and a split's folder counts for more than a file's name."""
    refuses_foreign_masks = _Since(4)
    """Masks and document borders under other trainers' names are refused. Before, they were ignored."""
    edits_the_config_file = _Since(4)
    """`model.args` change config.json before it is read. Before, they were set on the finished config."""
    learns_every_closing = _Since(4)
    """An answer's closing is learnt even if it is no special token. Before, only a chat's last one was."""
