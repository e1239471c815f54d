"""Files to rows: JSON, CSV, Parquet and Arrow are read a few rows at a time, each with its file and line."""

from __future__ import annotations

import csv
import importlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from hyper_parallel.train.data.config import DataConfig
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files.text import check_text, open_text

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]

LONGEST_ROW = 2**26
"""Characters. A row is held, and tokenised, in one piece."""
_ROWS_AT_ONCE = 64


def read_json(file: Path, config: DataConfig) -> Rows:
    """One object on each line, or one array of objects."""
    with open_text(file, config.encoding) as stream:
        is_array = stream.read(4096).lstrip("\ufeff \t\n").startswith("[")
    return _read_json_array(file, config) if is_array else read_json_lines(file, config, LONGEST_ROW)


def read_json_lines(file: Path, config: DataConfig, longest: int | None) -> Rows:
    with open_text(file, config.encoding) as stream:
        for number, line in _lines(stream, file, longest):
            # Joining files leaves their byte-order marks inside.
            if line := line.lstrip("\ufeff").strip():
                yield f"{file}:{number}", _parse_line(line, f"{file}:{number}")


def read_parquet(file: Path, config: DataConfig) -> Rows:
    with _reading(file, "pyarrow.parquet") as parquet:
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        yield from _rows_of(table.iter_batches(_ROWS_AT_ONCE, use_threads=False), file)


def read_arrow(file: Path, config: DataConfig) -> Rows:
    with _reading(file, "pyarrow.ipc") as ipc, open(file, "rb") as stream:
        if stream.peek(6).startswith(b"ARROW1"):
            reader = ipc.open_file(stream)
            yield from _rows_of(map(reader.get_batch, range(reader.num_record_batches)), file)
        else:
            yield from _rows_of(ipc.open_stream(stream), file)


def read_csv(file: Path, config: DataConfig) -> Rows:
    """Every column is text. The delimiter is the comma, semicolon or tab that the header has most of."""
    csv.field_size_limit(LONGEST_ROW)
    with _reading(file, "csv"), open_text(file, config.encoding) as stream:
        lines = (line for _, line in _lines(stream, file, LONGEST_ROW))
        header = next((line for line in lines if line.strip()), "")
        delimiter = max(",;\t" if ".csv" in file.name.lower() else "\t,;", key=header.count)
        is_spaced = f"{delimiter} " in header
        table = csv.reader(
            chain([header], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
        )
        names = [name.strip() for name in next(table, [])]
        for number, cells in enumerate((cells for cells in table if "".join(cells).strip()), 1):
            if len(cells) != len(names):
                raise TrainError(
                    f"{file}, row {number}: it has {len(cells)} cells, and the header {len(names)}."
                )
            yield f"{file}, row {number}", dict(zip(names, cells, strict=True))


def parsed(value: Any) -> Any:
    """Tables hold nested values as JSON text."""
    try:
        return (
            json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
        )
    except ValueError:
        return value


def _read_json_array(file: Path, config: DataConfig) -> Rows:
    """pyarrow and `datasets` would hold the whole array."""
    line, in_row = 1, 0

    def read(size: int) -> bytes:
        nonlocal line, in_row
        check_text(text := stream.read(size // 4), file, line)
        line, in_row = line + text.count("\n"), in_row + len(text)
        if in_row > LONGEST_ROW:
            raise _too_long(f"{file}:{line}")
        return text.encode()

    with _reading(file, "ijson") as ijson, open_text(file, config.encoding) as stream:
        for number, row in enumerate(ijson.items(SimpleNamespace(read=read), "item", use_float=True), 1):
            in_row = 0
            if not isinstance(row, dict):
                raise TrainError(
                    f'{file}, row {number}: it must be a JSON object, such as {{"text": "..."}}.'
                )
            yield f"{file}, row {number}", row


def _lines(stream: IO[str], file: Path, longest: int | None) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: stream.readline(longest or -1), ""), 1):
        if len(line) == longest:
            raise _too_long(f"{file}:{number}")
        check_text(line, file, number)
        yield number, line


def _rows_of(batches: Any, file: Path) -> Rows:
    numbers = count(1)
    for batch in batches:
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                place = f"{file}, row {next(numbers)}"
                if any(isinstance(value, str) and len(value) >= LONGEST_ROW for value in row.values()):
                    raise _too_long(place)
                yield place, {key: _without_nulls(value) for key, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """A table gives each object the keys of all the others, such as the arguments of other tools."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


@contextmanager
def _reading(file: Path, library: str) -> Iterator[Any]:
    try:
        module = importlib.import_module(library)
    except ImportError:
        raise TrainError(f"Reading {file} needs: pip install {library.partition('.')[0]}") from None
    try:
        yield module
    except (TrainError, OSError):
        raise
    except Exception as error:
        # Each of these libraries has errors of its own kinds.
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise TrainError(f"Cannot read {file}: {cause}. Mend it, or download it again.") from error


def _too_long(place: str) -> TrainError:
    return TrainError(f"{place}: a row may have {LONGEST_ROW:,} characters. Split it, or use a .txt file.")


def _parse_line(line: str, place: str) -> Row:
    try:
        row = json.loads(line, strict=False)
        if "\\ud" in line.lower():
            json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise TrainError(f"{place}: a \\u escape is half of a character. Mend or remove the row.") from None
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too big"
        fields = ", ".join(dict.fromkeys(re.findall(r'[{,]\s*"(\w+)"\s*:', line)))
        raise TrainError(
            f"{place}: the row is cut off or is not JSON ({cause}). Each line must be one whole JSON object."
            + (f" Its fields so far are: {fields}." if fields else "")
        ) from None
    if not isinstance(row, dict):
        raise TrainError(f'{place}: each line must be one JSON object, such as {{"text": "..."}}.')
    return row
