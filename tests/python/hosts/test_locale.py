"""A program's global C++ locale changes nothing that Plait writes or parses."""

import ctypes
import json

import plait
from hosts.cluster import FORCED_TCP
from hosts.mock_libraries import build_library
from live_status import await_status, states
from ranks import Job, Latch, assert_usable

GROUPS_EVERY_DIGIT = r"""
#include <locale>
struct Punctuation : std::numpunct<char> {
  char do_decimal_point() const override { return ','; }
  char do_thousands_sep() const override { return ' '; }
  std::string do_grouping() const override { return "\1"; }
};
const std::locale before = std::locale::global(std::locale(std::locale(), new Punctuation));
"""


def test_ports_traces_and_status_under_a_locale_that_groups_digits(tmp_path):
    library = build_library(tmp_path / "liblocale.so", GROUPS_EVERY_DIGIT)
    seen = Latch()

    def main():
        ctypes.CDLL(library)
        with plait.init() as context:
            if context.world.rank == 1:
                seen.wait()
            assert_usable(context.world)

    with Job(2, **FORCED_TCP, PLAIT_TRACE=tmp_path / "trace.json") as job:
        leader, _ = [job.fork(rank, main) for rank in range(2)]
        await_status(leader, lambda job: states(job) == ["waiting", "running"])
        seen.arrive()
        job.results()
    events = json.loads((tmp_path / "trace.json").read_text())
    assert "all_reduce" in str(events)
