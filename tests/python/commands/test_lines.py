"""How `plait run` buffers its ranks' output into lines, and prefixes each with the rank."""

from hypothesis import given, settings
from hypothesis import strategies as st

from plait.launch._lines import HOLD_LIMIT_BYTES, LineBuffer, LineMerger

seeded = settings(derandomize=True, deadline=None, database=None)


def merge(*writes):
    """The merged output, if each (rank, bytes) is forwarded without buffering."""
    merger = LineMerger()
    return b"".join(merger.add(rank, b"[%d] " % rank, data) for rank, data in writes)


def test_a_progress_bar_keeps_its_prefix():
    assert merge((0, b"10%"), (0, b"\r20%\r"), (0, b"30%\n")) == b"[0] 10%\r[0] 20%\r[0] 30%\n"


def test_crlf_and_empty_lines():
    assert merge((0, b"a\r"), (0, b"\n\nb\r\n")) == b"[0] a\r\n[0] \n[0] b\r\n"


def test_another_rank_neither_joins_nor_overwrites_an_open_line():
    assert merge((0, b"a"), (1, b"b\r"), (0, b"c\n")) == b"[0] a\n[1] b\r\n[0] c\n"


def test_an_endless_line_is_held_only_up_to_the_limit():
    lines, piece, passed = LineBuffer(), b"x" * 50_000, 0
    for count in range(1, 100):
        passed += len(lines.feed(piece))
        assert count * len(piece) - passed < HOLD_LIMIT_BYTES


@seeded
@given(st.lists(st.lists(st.sampled_from(b"a\xff\0\r\n"), min_size=1).map(bytes)))
def test_one_stream_changes_only_by_its_prefixes(pieces):
    lines = LineBuffer()
    ready = [*map(lines.feed, pieces), lines.release()]
    merged = merge(*((0, data) for data in ready if data))
    assert merged.replace(b"[0] ", b"") == b"".join(pieces)


@seeded
@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([b"a", b"b\n", b"c\nd", b"\n"]))))
def test_lines_stay_whole_however_writes_interleave(writes):
    writes = [*writes, *((rank, b"\n") for rank in range(3))]
    buffers = [LineBuffer() for _ in range(3)]
    ready = [(rank, buffers[rank].feed(data)) for rank, data in writes]
    merged = merge(*(write for write in ready if write[1])).splitlines()
    for rank in range(3):
        written = b"".join(data for writer, data in writes if writer == rank)
        assert [x[4:] for x in merged if x.startswith(b"[%d] " % rank)] == written.splitlines()
