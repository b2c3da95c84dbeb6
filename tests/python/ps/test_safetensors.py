"""Exporting and importing tables as safetensors files, checked against that library."""

import contextlib
import io
import json
import struct

import numpy as np
import pytest

import plait
from plait import ps
from process_info import reset_peak, status_bytes

from .jobs import counter, on_workers, ones, spread

safetensors = pytest.importorskip("safetensors.numpy")
ml_dtypes = pytest.importorskip("ml_dtypes")


@on_workers(servers=3, workers=2)
def test_the_library_reads_an_export_and_another_table_imports_it(job, tmp_path):
    path = tmp_path / "items.safetensors"
    source = job.table('say "é"\n', dim=257)
    source.export_safetensors(path)
    assert safetensors.load_file(path)["weights"].shape == (0, 257)
    source.import_safetensors(path)
    keys = spread(range(15_000))
    rows = source.pull(keys)
    source.export_safetensors(path)
    found = safetensors.load_file(path)
    np.testing.assert_array_equal(np.sort(found["keys"]), np.sort(keys))
    np.testing.assert_array_equal(found["weights"], source.pull(found["keys"]))
    assert list(tmp_path.iterdir()) == [path]

    target = job.table("target", dim=257, optimizer=ps.Adagrad(1), admit_after=2)
    target.pull([0, 1])
    target.push([0, 1], ones(target, [0, 1]))
    job.step()
    other = target.pull([1])
    upcoming = target.prefetch(keys)
    target.import_safetensors(path)
    assert len(target) == len(keys) + 1
    np.testing.assert_array_equal(upcoming.wait(), rows)
    np.testing.assert_array_equal(target.pull([1]), other)
    target.push([0], ones(target, [0]))  # A first update again.
    job.step()
    np.testing.assert_allclose(target.pull([0]), rows[:1] - 1, rtol=1e-6)


@on_workers(servers=2)
def test_other_number_types_are_converted(job, tmp_path):
    table = counter(job, rows=3)
    for dtype, key_type in ((np.float16, "i4"), (ml_dtypes.bfloat16, "u4"), (np.float64, "u8")):
        weights = np.array([[0.1, -2], [6e-7, 65000], [0, -1e-5]]).astype(dtype)
        tensors = {"weights": weights, "keys": np.array([2, 0, 1], key_type), "more": np.ones(3)}
        safetensors.save_file(tensors, tmp_path / "t", metadata={"a": '"}\\'})
        table.import_safetensors(tmp_path / "t")
        np.testing.assert_array_equal(table.pull([2, 0, 1]), weights.astype(np.float32))


@on_workers(servers=2, workers=2)
def test_a_wrong_file_is_refused_by_name_and_changes_no_row(job, tmp_path):
    table, dense = counter(job), counter(job, "dense", rows=3)
    keys, weights = np.arange(4), np.ones((4, 2), np.float32)
    good = safetensors.save({"keys": keys, "weights": weights})

    def with_header(header):
        text = header if isinstance(header, bytes) else json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text

    huge = {"dtype": "I64", "shape": [2**61], "data_offsets": [0, 0]}

    def at(**offsets):
        return with_header({name: {"data_offsets": pair} for name, pair in offsets.items()})

    cases = [
        (at(keys=[0, 8], weights=[0, 8]) + bytes(8), '"keys" and "weights" overlap'),
        (at(a=[15, 24], empty=[9, 9], b=[8, 16], c=[0, 8]) + bytes(24), '"b" and "a" overlap'),
        (at(keys=[8, 0]) + bytes(8), '"keys" ends before it starts'),
        (at(keys=[0, 0, 0]), "has more than 2 numbers"),
        (with_header({"keys": {"shape": [1] * 65}}), "has more than 64 numbers"),
        ({"weights": weights}, 'no tensor "keys"'),
        ({"keys": keys, "weights": weights[:3]}, r"shape \[3, 2\], not \[4, 2\]"),
        ({"keys": keys, "weights": weights.ravel()}, "1 dimensions, not 2"),
        ({"keys": keys.astype(float), "weights": weights}, '"F64"; convert it to I64'),
        ({"keys": keys // 2, "weights": weights}, "key 0 twice"),
        ({"keys": keys, "weights": weights * [[1], [1], [1], [1e39]]}, "key 3 is not a finite"),
        (b"", "not a safetensors file"),
        (b"keys,weights\n1,2\n", "not a safetensors file"),
        (good + b"\n", "damaged"),
        (with_header(b'{"__metadata__":' + b"[" * 10_000), "malformed"),
        (with_header({"keys": huge}), "do not fit its shape"),
        (with_header(b'{"__metadata__":' + b"[" * 10**6 + b"]" * 10**6 + b"}"), "too deeply"),
        (with_header(b'{"keys":{"more":' + b'{"a":' * 10**5), "too deeply"),
        (with_header(b'{"keys" {}}'), "malformed at byte 8"),
        (with_header(b"{}x"), "malformed at byte 2"),
        (with_header(b"{}\0x"), "malformed at byte 2"),
        (with_header(b'{"\xff":{}}'), "malformed at byte 2"),
        (with_header([]), "it is not a JSON object"),
        (with_header({"keys": [0]}), '"keys" is not a JSON object'),
        (with_header({"keys": {"dtype": "I64"}}), '"keys" has no data_offsets'),
        (with_header({"keys": {"dtype": 8}}), '"dtype" of "keys" is not a string'),
        (with_header(b'{"keys":{},"k\\u0065ys":{}}'), 'lists "keys" twice'),
        (with_header(b'{"keys":{"shape":[1],"shape":[1]}}'), '"shape" of "keys" appears twice'),
        (with_header(b'{"keys":{"shape":[1e999]}}'), "malformed"),
        *(
            (with_header({"keys": {field: value}}), f'"{field}" of "keys" is not a list of whole')
            for field in ("shape", "data_offsets")
            for value in ([-1], [0.5], [1.0], [2**64], ["1"], [[1]], [None], 1, {})
        ),
        *((good[:end], "damaged|cut short") for end in range(1, len(good), 9)),
    ]
    path = tmp_path / "wrong.safetensors"
    for content, message in cases:
        if job.is_first_worker:
            path.write_bytes(content if isinstance(content, bytes) else safetensors.save(content))
        with pytest.raises(plait.Error, match=rf"wrong\.safetensors.*({message})"):
            table.import_safetensors(path)
    if job.is_first_worker:
        path.write_bytes(good)
    with pytest.raises(plait.Error, match="key 3, but the table's are from 0 to 2"):
        dense.import_safetensors(path)
    with pytest.raises(plait.Error, match="not a regular file"):
        table.import_safetensors(tmp_path)
    assert len(table) == 0
    assert not dense.pull().any()


@on_workers()
def test_a_header_beyond_the_formats_limit_is_refused_unread(job, tmp_path):
    path = tmp_path / "huge.safetensors"
    length = 100_000_001
    with path.open("wb") as file:
        file.write(struct.pack("<Q", length))
        file.truncate(8 + length)  # Sparse. Parsing these zeros would give another error.
    with pytest.raises(plait.Error, match="not a safetensors file"):
        counter(job).import_safetensors(path)


@on_workers()
def test_a_huge_header_gets_a_short_refusal_in_bounded_memory(job, tmp_path):
    table, path = counter(job), tmp_path / "t"
    many = b"".join(b'"%d":{},' % i for i in range(70_000))
    for start, filler, message in [
        (b'{"', b"a", "more than 4 MiB"),
        (b'{"keys":{"dtype":"', b"a", "more than 4 MiB"),
        (b'{"__metadata__":[', b"[],null,", "more than 4 MiB"),
        (b'{"' + b"a" * 5000 + b'":', b" ", r'"a{80}"\.\.\. has more than 1024 bytes'),
        (b"{" + many, b" ", "more than 65536 tensors"),
    ]:
        with path.open("wb") as file:
            file.write(struct.pack("<Q", 90_000_000) + start + filler * (5_000_000 // len(filler)))
            file.truncate(8 + 90_000_000)
        reset_peak()
        before = status_bytes("VmRSS")
        with pytest.raises(plait.Error, match=message) as raised:
            table.import_safetensors(path)
        assert status_bytes("VmHWM") - before < 60 << 20
        assert len(str(raised.value)) < len(str(path)) + 200


@on_workers(layout="colocated")
def test_an_export_removes_the_drafts_of_killed_ones_and_nothing_else(job, tmp_path):
    table, drafts = counter(job, rows=3), set()
    for name in "ttu":
        table.export_safetensors(
            tmp_path / name, progress=lambda *_: drafts.update(tmp_path.glob("*.draft"))
        )
    assert len(drafts) == 3
    others = {tmp_path / name for name in ("t.draft", "t.notes-0123456789.draft", "t.1.draft")}
    for path in drafts | others:
        path.touch()  # As if each export had been killed.
    table.export_safetensors(tmp_path / "t")
    assert set(tmp_path.glob("*.draft")) == others | {d for d in drafts if d.name[0] == "u"}


@on_workers(layout="colocated")
def test_a_tables_name_stays_text_in_a_progress_bar(job, tmp_path):
    with contextlib.redirect_stderr(io.StringIO()) as output:
        counter(job, "\x1b[2J\x9b[b]", rows=1).export_safetensors(tmp_path / "t", progress=True)
    assert r"Exporting \x1b[2J\x9b[b]" in output.getvalue()


@on_workers()
def test_white_space_and_unknown_fields_in_a_header_are_skipped(job, tmp_path):
    unknown = {"shape": [-1.5, None, {"dtype": True}]}
    header = {
        "keys": {"more": unknown, "dtype": "I64", "shape": [1], "data_offsets": [0, 8]},
        "__metadata__": unknown,
        "weights": {"data_offsets": [8, 16], "shape": [1, 2], "dtype": "F32", "more": 7},
    }
    text = json.dumps(header, indent=1).replace("\n", "\r\n").encode()
    (tmp_path / "t").write_bytes(struct.pack("<Q", len(text)) + text + struct.pack("<q2f", 5, 1, 2))
    table = counter(job)
    table.import_safetensors(tmp_path / "t")
    assert table.pull([5]).tolist() == [[1, 2]]
