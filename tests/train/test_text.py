"""A text reads the same in any Unicode encoding, and no other encoding is guessed."""

import random

import pytest

from hyper_parallel.train.files.text import NotText, check_text, open_text

LINES = ["a\n", "“Quoted” she said.\n", "Привет, мир! Hello.\n", "標題\nThen English.\n", "😀😀 emoji 🎉\n"]
LINES += ["café déjà vu\n", "# coding: utf-16\n", "\x1b[0m log \x0c\n", '{"input_ids": [1, 2]}\n']
TEXTS = [*LINES, *("".join(random.Random(n).choices(LINES, k=3 * n)) for n in range(1, 40))]


@pytest.fixture
def reread(tmp_path):
    def reread(content, encoding="utf-8"):
        (file := tmp_path / "a.txt").write_bytes(content)
        with open_text(file, encoding) as stream:
            check_text(text := stream.read(), file, 1)
        return text

    return reread


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_with_and_without_a_mark(reread, saved_as):
    for text in TEXTS:
        assert reread(text.encode(saved_as)) == text
        assert reread(f"\ufeff{text}".encode(saved_as), "cp1252") == text


@pytest.mark.parametrize(
    ("text", "encoding"), [("café\n", "cp1252"), ("Привет, мир\n", "cp1251"), ("你好世界", "gbk")]
)
@pytest.mark.parametrize("copies", [1, 2, 500])
def test_a_code_page_is_read_only_when_named(reread, text, encoding, copies):
    content = text.encode(encoding) * copies
    assert reread(content, encoding) == text * copies
    with pytest.raises(NotText):
        reread(content)


def test_a_stray_nul_is_not_taken_for_utf_16(reread):
    with pytest.raises(NotText, match="a.txt:1"):
        reread(b"a\0b c\n" * 50)
