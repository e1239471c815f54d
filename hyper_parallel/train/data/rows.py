"""Files to rows: JSON, CSV, Parquet and Arrow are read a few rows at a time, each with its file and line."""

from __future__ import annotations

import csv
import importlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count, dropwhile, islice
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files.text import check_text, open_text

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]

LONGEST_ROW = 2**26
"""The most characters that a row may have, since a row is held in memory whole."""
_ROWS_AT_ONCE = 64
_MOST_TITLE_LINES = 10
_DELIMITER_LINE = re.compile(r'\s*"?sep=(.)"?[,;\s]*', re.I)


def read_json(file: Path, encoding: str) -> Rows:
    """Read a file that has one JSON object on each line, or one array of objects."""
    with open_text(file, encoding) as stream:
        is_array = stream.read(4096).lstrip("\ufeff \t\n").startswith("[")
    return _read_json_array(file, encoding) if is_array else read_json_lines(file, encoding, LONGEST_ROW)


def read_json_lines(file: Path, encoding: str, longest: int | None) -> Rows:
    with open_text(file, encoding) as stream:
        for number, line in _lines(stream, file, longest):
            # Joining files leaves their byte-order marks inside.
            if line := line.lstrip("\ufeff").strip():
                yield f"{file}:{number}", _parse_line(line, f"{file}:{number}")


def read_parquet(file: Path) -> Rows:
    with _reading(file, "pyarrow.parquet") as parquet:
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        yield from _rows_of(table.iter_batches(_ROWS_AT_ONCE, use_threads=False), file)


def read_arrow(file: Path) -> Rows:
    with _reading(file, "pyarrow.ipc") as ipc, open(file, "rb") as stream:
        if stream.peek(6).startswith(b"ARROW1"):
            reader = ipc.open_file(stream)
            yield from _rows_of(map(reader.get_batch, range(reader.num_record_batches)), file)
        else:
            yield from _rows_of(ipc.open_stream(stream), file)


def read_csv(file: Path, encoding: str, forms: Sequence[set[str]]) -> Rows:
    """Yield a table's rows as text. The header should have one of the sets of column names in `forms`.

    The delimiter is that of Excel's `sep=` line, or else the comma, semicolon or tab that the header has most
    of. A title above the header is skipped.
    """
    csv.field_size_limit(LONGEST_ROW)
    with _reading(file, "csv"), open_text(file, encoding) as stream:
        lines = dropwhile(str.isspace, (line for _, line in _lines(stream, file, LONGEST_ROW)))
        top = list(islice(lines, _MOST_TITLE_LINES + 2))
        delimiters = ",;\t" if ".csv" in file.name.lower() else "\t,;"
        if top and (declared := _DELIMITER_LINE.fullmatch(top[0])):
            top, delimiters = list(dropwhile(str.isspace, top[1:])), declared[1]
        if not top:
            return
        # Were an opening fence skipped as a title, the closing one would be a row of a one-column table.
        header = _find_header(top, delimiters, forms)
        if any(line.startswith("```") for line in top[: header + 1]):
            raise TrainError(f"{file} has a Markdown fence above its header. Remove its two lines of ```.")
        top = top[header:]
        table = csv.reader(chain(top, lines), strict=True, **_dialect(top[0], delimiters))
        names = [name.strip() for name in next(table)]
        for number, cells in enumerate((cells for cells in table if "".join(cells).strip()), 1):
            if len(cells) != len(names):
                raise TrainError(
                    f"{file}, row {number}: the row has {len(cells)} cells, but the header "
                    f"`{top[0].strip()[:60]}` has {len(names)}. Mend the row, or remove the lines above the "
                    "true header."
                )
            yield f"{file}, row {number}", dict(zip(names, cells, strict=True))


def _dialect(header: str, delimiters: str) -> dict[str, Any]:
    delimiter = max(delimiters, key=header.count)
    return {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in header}


def _find_header(lines: list[str], delimiters: str, forms: Sequence[set[str]]) -> int:
    """Return the index of the table's header line. `forms` lists the sets of column names to look for.

    A row of data may hold such a name too, so a line counts only if the lines above it look like a title:
    each has fewer cells than the header. In a table of one column that cannot tell them apart, so there the
    title must be a single line, or end with an empty line or a `#` comment.
    """
    widths: list[int] = []
    for at, line in enumerate(lines):
        dialect = _dialect(line, delimiters)
        names = {cell.strip().lower() for cell in next(csv.reader(lines[at:], **dialect))} - {""}
        if any(form <= names for form in forms):
            # A comma before a space is a title's punctuation.
            above = csv.reader((each.replace(", ", " ") for each in lines[:at]), **dialect)
            widest = max((sum(bool(cell.strip()) for cell in cells) for cells in above), default=0)
            if widest < len(names) or (
                widest == 1 and (at == 1 or not widths[-1] or lines[at - 1][0] == "#")
            ):
                return at
        widths.append(len(names))
    # The rows will be refused for their fields, and that message should list those of the likeliest header.
    return next((at for at, width in enumerate(widths[:-1]) if width > 1), 0)


def parsed(value: Any) -> Any:
    """Parse a list or an object that a table holds as JSON text, and return any other value as it is."""
    try:
        return (
            json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
        )
    except ValueError:
        return value


def _read_json_array(file: Path, encoding: str) -> Rows:
    """Stream the array with ijson, since pyarrow and `datasets` would hold all of it."""
    line, in_row = 1, 0

    def read(size: int) -> bytes:
        nonlocal line, in_row
        # ijson scans an unfinished string again after each read, so reads grow with the row.
        wanted = size and max(size // 4, min(in_row, LONGEST_ROW - in_row))
        check_text(text := stream.read(wanted), file, line)
        line, in_row = line + text.count("\n"), in_row + len(text)
        if in_row > LONGEST_ROW:
            raise _too_long(f"{file}:{line}")
        return text.encode()

    with _reading(file, "ijson") as ijson, open_text(file, encoding) as stream:
        for number, row in enumerate(ijson.items(SimpleNamespace(read=read), "item", use_float=True), 1):
            in_row = 0
            if not isinstance(row, dict):
                raise TrainError(
                    f'{file}, row {number}: a row must be a JSON object, such as {{"text": "..."}}.'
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
    """Drop null fields: Arrow gives each object the keys of all others, such as other tools' arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


@contextmanager
def _reading(file: Path, library: str) -> Iterator[Any]:
    """Yield the imported `library`, and turn its errors into a `TrainError` that names the file."""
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
    return TrainError(
        f"{place}: a row may have {LONGEST_ROW:,} characters. Split this one, or use a .txt file."
    )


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
