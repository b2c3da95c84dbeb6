"""A few faults of soak.py, and proof that its checks can fail."""

import pytest

from healing import checks

pytest.importorskip("torch")

from healing import soak


@pytest.mark.parametrize(("hosts", "faults"), [(1, 12), (3, 6)])
def test_a_short_soak(hosts, faults):
    problems, summary = soak.run(faults, hosts, seed=0)
    assert not problems, (problems, summary)


def step(pid, number, rank=0, bits=0, descriptors=10):
    return checks.Step(pid, number, bits, rank, 2, 1 << 20, descriptors, 3)


def test_the_checks_find_other_bits_a_second_job_and_a_leak():
    calm = [step(1, number) for number in range(100)]
    assert not checks.wrong_bits(calm, calm)
    assert checks.wrong_bits([step(2, 5, bits=1)], calm)

    heir = [step(2, number) for number in range(50, 100)]
    assert not checks.second_jobs(calm[:50] + heir + calm[50:52])
    assert checks.second_jobs(calm[:50] + heir[:5] + calm[50:55])

    assert not checks.growth(calm)[0]
    assert checks.growth([step(1, number, descriptors=number) for number in range(100)])[0]
