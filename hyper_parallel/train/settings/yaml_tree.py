"""Parse YAML into nested dicts and lists of text, and keep the line of each key.

YAML's own guesses are left out (`no` as False, `010` as 8, `1e-4` as text): the schema gives the types.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from hyper_parallel.train.errors import ConfigError

MAX_CHARACTERS = 100_000
MAX_DEPTH = 20
MAX_VALUES = 10_000

KeyPath = tuple[str | int, ...]

_NULLS = ("", "~", "null", "Null", "NULL")
_STANDARD = "tag:yaml.org,2002:"
_DATA_TAGS = {_STANDARD + name for name in ("str", "int", "float", "bool", "null", "map", "seq")}


class Unquoted(str):
    """A YAML scalar that had no quotes, and so may be a number or a flag where no type is declared."""


def unquoted(text: str) -> Unquoted | None:
    return None if text in _NULLS else Unquoted(text)


@dataclass
class Tree:
    value: Any
    lines: dict[KeyPath, int] = field(default_factory=dict)
    """The line number of each key and list item, by its path from this node."""
    depth: int = 0

    def adopt(self, key: str | int, line: int, child: Tree) -> None:
        self.lines[(key,)] = line
        self.lines.update({(key, *path): at for path, at in child.lines.items()})
        self.depth = max(self.depth, child.depth + 1)


def parse_yaml(text: str, source: str) -> Tree:
    """Parse the single YAML document in `text`. An error's message starts with `source` and the line."""
    if len(text) > MAX_CHARACTERS:
        raise ConfigError(f"{source}: a config has at most {MAX_CHARACTERS:,} characters. Check the path.")
    try:
        return _Composer(yaml.parse(text, yaml.SafeLoader), source).document()
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_explain(error, text, source)) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{source}:{line}: remove the control character on this line.") from error


class _Composer:
    """Builds a `Tree` from the YAML parser's events, so that it can stop early at a size or depth limit."""

    def __init__(self, events: Iterator[Any], source: str) -> None:
        self._events, self._source = events, source
        self._anchors: dict[str, Tree] = {}
        self._values = 0

    def document(self) -> Tree:
        found = Tree(None)
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                tree = self._tree(next(self._events), 0)
                if tree.value is not None and found.value is not None:
                    raise self._error(event, "a second YAML document starts here. Remove the `---`")
                found = found if tree.value is None else tree
        return found

    def _tree(self, event: Any, depth: int) -> Tree:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"*{event.anchor} names no earlier anchor. If it is text, quote it")
            tree = self._anchors[event.anchor]
            self._count(event, 1 + len(tree.lines), depth + tree.depth)
            return tree
        self._count(event, 1, depth)
        if event.tag is not None and event.tag not in _DATA_TAGS:
            raise self._error(event, f"a config is plain data, and takes no tag such as {event.tag}")
        if isinstance(event, yaml.ScalarEvent):
            quoted = event.tag == _STANDARD + "str" if event.tag else event.style
            tree = Tree(event.value if quoted else unquoted(event.value))
        elif isinstance(event, yaml.SequenceStartEvent):
            tree = self._sequence(depth + 1)
        else:
            tree = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = tree
        return tree

    def _sequence(self, depth: int) -> Tree:
        tree = Tree([])
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            item = self._tree(event, depth)
            tree.adopt(len(tree.value), event.start_mark.line + 1, item)
            tree.value.append(item.value)
        return tree

    def _mapping(self, depth: int) -> Tree:
        tree, seen = Tree({}), dict[str, int]()
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            line = event.start_mark.line + 1
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be a plain name")
            key = event.value
            if key in seen:
                raise self._error(event, f"the key `{key}` is already on line {seen[key]}. Keep one of them")
            seen[key] = line
            child = self._tree(next(self._events), depth)
            if key == "<<":
                self._merge(tree, child, event)
            else:
                tree.adopt(key, line, child)
                tree.value[key] = child.value
        return tree

    def _merge(self, tree: Tree, merged: Tree, event: Any) -> None:
        for mapping in merged.value if isinstance(merged.value, list) else [merged.value]:
            if not isinstance(mapping, dict):
                raise self._error(event, "`<<` merges mappings only")
            tree.value = mapping | tree.value
        tree.lines = merged.lines | tree.lines
        tree.depth = max(tree.depth, merged.depth)

    def _count(self, event: Any, values: int, depth: int) -> None:
        self._values += values
        if depth > MAX_DEPTH:
            raise self._error(event, f"a config nests at most {MAX_DEPTH} levels deep")
        if self._values > MAX_VALUES:
            raise self._error(event, f"a config has at most {MAX_VALUES:,} values, with its aliases expanded")

    def _error(self, event: Any, cause: str) -> ConfigError:
        return ConfigError(f"{self._source}:{event.start_mark.line + 1}: {cause}.")


def _explain(error: yaml.MarkedYAMLError, text: str, source: str) -> str:
    unfinished = error.context_mark is not None and "scanning" in (error.context or "")
    mark = error.context_mark if unfinished else error.problem_mark
    lines = text.split("\n")
    number = min(mark.line if mark else 0, len(lines) - 1)
    if "\\t" in (error.problem or ""):
        cause = "YAML takes no tab here. Indent with spaces"
    elif "\xa0" in "".join(lines[max(0, number - 1) : number + 1]):
        cause = "this line or the one before has a no-break space. Replace it with a plain one"
    elif lines[number].startswith("```"):
        cause = "remove the Markdown fence"
    elif "alias" in (error.context or ""):
        cause = "in YAML a leading `*` starts an alias. If this is a pattern, quote it"
    elif "escape" in (error.problem or ""):
        cause = "in double quotes a backslash starts an escape. Use single quotes"
    elif "mapping values are not allowed" in (error.problem or ""):
        cause = "unexpected `:`. Check the indent and the space after each colon, and quote text with a colon"
    else:
        cause = f"not valid YAML: {error.problem}" + (f" ({error.context})" if error.context else "")
    return f"{source}:{number + 1}: {cause}.\n    {lines[number][:120].strip()}".rstrip()
