"""A few trials of soak.py, which kills a rank at a random moment."""

import soak


def test_a_short_soak(capsys):
    assert soak.main(["--trials", "20"]) == 0, capsys.readouterr().out
