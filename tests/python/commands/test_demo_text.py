"""How `plait demo` reads a text file: encodings, line ends and bad files."""

import codecs

import pytest

from plait.cli import UsageError
from plait.demo._text import MIN_CHARACTERS, builtin_text, read_text

TEXT = "Zoë braids 三 strands 🧵\n\n\tand ties them.\n" * 20


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n", "\u2028"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
def test_every_form_gives_the_same_text(tmp_path, mark, encoding, line_end):
    (tmp_path / "a").write_bytes((mark + TEXT.replace("\n", line_end)).encode(encoding))
    assert read_text(tmp_path / "a") == TEXT


def test_an_accent_and_its_letter_are_one_character(tmp_path):
    (tmp_path / "a").write_bytes(TEXT.replace("ë", "e\u0308").encode())
    assert read_text(tmp_path / "a") == TEXT


BAD_FILES = {
    "nothing": (b"", "is empty"),
    "only a mark": (codecs.BOM_UTF16_LE, "is empty"),
    "blank": (b" \r\n" * 1000, "is empty"),
    "short": ("é".encode() * (MIN_CHARACTERS - 1), f"too short.* {MIN_CHARACTERS - 1}$"),
    "latin-1": ("one\r\ntwo\rcafé\n".encode("latin-1") * 100, "not valid UTF-8 in line 3"),
    "cut off": (TEXT.encode("utf-16")[:-1], "not valid UTF-16 in line 60"),
    "unmarked": ("plain text\n".encode("utf-16-le") * 100, "NUL.*byte-order mark"),
    "utf-32": ("plain text\n".encode("utf-32") * 100, "NUL.*UTF-8"),
}


@pytest.mark.parametrize(("data", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_named_with_the_cause(tmp_path, data, cause):
    (tmp_path / "bad.txt").write_bytes(data)
    with pytest.raises(UsageError, match=f"bad.txt.*{cause}"):
        read_text(tmp_path / "bad.txt")


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(UsageError, match="Is a directory"):
        read_text(tmp_path)


def test_the_builtin_text_is_long_english():
    assert builtin_text().count(" the ") > 1000
