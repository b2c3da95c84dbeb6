"""The pipeline examples learn."""

import ast
import re

import pytest

from example_jobs import run_example

pytest.importorskip("torch")


def outputs_of(name, size, *arguments):
    return run_example(name, size, *arguments, timeout=240)


def losses_in(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


def test_the_gpt_learns_in_stages_and_continues_each_prompt():
    output = outputs_of("pipeline_gpt.py", 3, "--steps", "10", "--characters", "5")[0]
    first, held_out = losses_in(output)
    assert held_out < first - 0.5
    texts = [ast.literal_eval(line) for line in output.splitlines()[-4:]]
    assert [text[:-5] for text in texts] == ["The ", "A class ", "If the value ", "Python"]


def test_servers_stages_and_replicas_learn_together():
    first, *_, last = losses_in(outputs_of("pipeline_with_servers.py", 5, "--steps", "40")[1])
    assert last < first / 4
