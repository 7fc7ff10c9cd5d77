import gzip
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import meganeura as mn
from meganeura.data import Characters, read_idx, read_text, windows

IMAGES = b"\0\0\x08\x03" + struct.pack(">3I", 2, 1, 3) + bytes([0, 1, 2, 253, 254, 255])
ZIPPED = gzip.compress(IMAGES, mtime=0)


@pytest.fixture
def file(tmp_path):
    def write(content, name="sample"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", ["images", "images.gz"])
@pytest.mark.parametrize("content", [IMAGES, ZIPPED], ids=["plain", "zipped"])
def test_idx_whatever_its_name(file, content, name):
    images = read_idx(str(file(content, name)))
    assert_array_equal(images, np.uint8([[[0, 1, 2]], [[253, 254, 255]]]), strict=True)
    assert images.flags.writeable


@pytest.mark.parametrize(("code", "letter"), [(0x09, "b"), (0x0B, "h"), (0x0C, "i"), (0x0D, "f"), (0x0E, "d")])
def test_idx_types(file, code, letter):
    content = bytes([0, 0, code, 1]) + struct.pack(f">I2{letter}", 2, -3, 100)
    assert_array_equal(read_idx(file(content)), np.array([-3, 100], letter), strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an IDX file"),
        (b"<html>Not found</html>", "not an IDX file"),
        (b"\0\0\x07\x00\0", "not an IDX file"),
        (IMAGES[:10], "not an IDX file"),
        (IMAGES[:-1], r"shape \(2, 1, 3\) takes 6 bytes, but it has 5"),
        (IMAGES + b"\n", "but it has 7"),
        (IMAGES[:4] + b"\xff" * 18, "damaged"),
        (ZIPPED[:-10], "cannot read"),
        (ZIPPED[:10] + b"\xff" * 20, "cannot read"),
        (ZIPPED[:-8] + bytes(8), "cannot read.*CRC"),
    ],
)
def test_damaged_idx(file, content, message):
    with pytest.raises(mn.Error, match=message) as error:
        read_idx(path := file(content))
    assert str(path) in str(error.value)


@pytest.mark.parametrize("read", [read_idx, read_text])
def test_missing_file_or_folder(read, tmp_path):
    for path in tmp_path / "missing", tmp_path:
        with pytest.raises(mn.Error, match="cannot read"):
            read(path)


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_as_any_editor_saves_it(file, start, end):
    assert read_text(file(f"{start}café{end}{end}日本 {end}".encode())) == "café\n\n日本 \n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_is_dropped_in_any_encoding(file, encoding):
    path = file("\ufeffcafé\r\n".encode(encoding))
    assert read_text(path, encoding) == "café\n"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_must_be_named(file, encoding):
    path = file("café".encode(encoding))
    with pytest.raises(mn.Error, match="save it as UTF-8, or pass encoding="):
        read_text(path)
    assert read_text(path, encoding) == "café"


def test_unknown_encoding(file):
    with pytest.raises(mn.Error, match="'utf-9' is not a text encoding"):
        read_text(file(b"a"), "utf-9")


def test_characters():
    characters = Characters("b😀a\nb")
    assert (len(characters), characters.symbols) == (4, "\nab😀")
    assert_array_equal(characters.encode("😀ab"), np.int32([3, 1, 2]), strict=True)
    assert characters.decode(np.array([3, 1, 2])) == characters.decode(iter([3, 1, 2])) == "😀ab"
    assert characters.decode(characters.encode("")) == ""


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Characters("ab").encode("abc"), "character 'c' is not in"),
        (lambda: Characters("ab").decode([0, 2]), "id 2 is outside the range 0 to 1"),
        (lambda: Characters("ab").decode([-1]), "id -1 is outside"),
        (lambda: Characters("ab").decode([[0, 1]]), "one row"),
        (lambda: Characters("ab").decode([0.5]), "must be int32"),
        (lambda: Characters(b"ab"), "not bytes"),
        (lambda: windows([1, 2, 3], 3), "at least 4 tokens"),
        (lambda: windows(np.zeros((5, 5), int), 2), r"shape \(5, 5\)"),
        (lambda: windows("some text", 2), "tokens must hold"),
        (lambda: windows([1, 2, 3], 0), "length must be at least 1"),
        (lambda: windows([1, 2, 3], 1, 0), "stride must be at least 1"),
    ],
)
def test_misuse_is_explained(attempt, message):
    with pytest.raises(mn.Error, match=message):
        attempt()


def test_windows_are_views_with_the_next_tokens_as_targets():
    tokens = np.arange(7)
    inputs, targets = windows(tokens, 2, stride=2)
    assert (inputs.tolist(), targets.tolist()) == ([[0, 1], [2, 3], [4, 5]], [[1, 2], [3, 4], [5, 6]])
    assert np.shares_memory(inputs, tokens)
    assert [len(windows(tokens, length)[0]) for length in (1, 6)] == [6, 1]
