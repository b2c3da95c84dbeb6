"""`plait demo`: its model, data, schedule and progress display, and one short run."""

import copy
import io
import math
import os
import re

import pytest
import torch
from rich.console import Console
from torch.nn.functional import cross_entropy

from plait.demo._corpus import PADDING, Corpus
from plait.demo._model import make_gpt
from plait.demo._progress import show_progress
from plait.demo._recipe import CONTEXT, learning_rate
from plait.demo._text import MIN_CHARACTERS, builtin_text
from plait.demo._training import Trainer, time_steps, validate
from plait.torch import build_adapter
from pytorch import jobs as torch_jobs


def test_the_model_sees_only_the_past_and_can_be_cut():
    torch.manual_seed(0)
    model = make_gpt(10, 8, layers=2, width=16)
    tokens = torch.arange(8).repeat(2, 1)
    tokens[1, 5] = 9
    logits = model(tokens)
    torch.testing.assert_close(logits[0, :5], logits[1, :5])
    assert not torch.allclose(logits[0, 6], logits[1, 6])
    torch.testing.assert_close(model[2:](model[:2](tokens)), logits)


@pytest.mark.parametrize("length", [MIN_CHARACTERS, 1290, 5003])
def test_the_last_tenth_is_validated_once_and_never_trained_on(length):
    text = "".join(chr(0x1F000 + number) for number in range(length))
    corpus, split = Corpus(text), length * 9 // 10
    inputs, targets = corpus.validation_rows()
    assert corpus.decode(targets[targets != PADDING]) == text[split + 1 :]
    assert corpus.decode(inputs[targets != PADDING]) == text[split:-1]
    for _, (inputs, targets) in zip(range(200), corpus.training_batches(), strict=False):
        assert torch.equal(inputs + 1, targets)
        assert targets.shape == (12, CONTEXT)
        assert targets.max() < split


def test_the_rate_warms_up_and_decays():
    rates = [learning_rate(step, 2000) for step in (0, 100, 1050, 1999)]
    assert rates == pytest.approx([1e-3 / 101, 1e-3, 5.5e-4, 1e-4], rel=1e-4)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_suits_its_output(terminal):
    output = io.StringIO()
    console = Console(file=output, force_terminal=terminal, force_interactive=terminal, _environ={})
    show_progress([2.0] * 55, 55, console)
    assert "55/55" in output.getvalue()
    assert "loss 2.000" in output.getvalue()
    assert ("\x1b" in output.getvalue()) == terminal
    assert output.getvalue().count("\n") == (1 if terminal else 10)


def test_five_ranks_compute_what_one_process_would():
    """Five ranks share 12 rows unevenly, and outnumber the rows that there are to validate."""

    def loss_of(model, batch):
        return cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

    def check():
        corpus = Corpus(builtin_text()[:2000])
        torch.manual_seed(0)
        model = make_gpt(len(corpus.alphabet), 64, layers=1, width=16)
        alone = copy.deepcopy(model)
        loss_of(alone, next(corpus.training_batches())).backward()
        torch.nn.utils.clip_grad_norm_(alone.parameters(), 1.0)
        Trainer(model, corpus).step(1e-3)
        for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)

        before = copy.deepcopy(model.state_dict())
        assert all(time_steps(model, corpus, {"a": None, "b": None}, 1).values())
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

        loss, characters = validate(model, corpus)
        assert characters == 199
        assert abs(loss - loss_of(model, corpus.validation_rows()).item()) < 1e-5

    build_adapter()
    torch.optim.AdamW([torch.zeros(1)])  # Its imports are slow, so do them before the forks.
    torch_jobs.run(5, check)


def test_the_demo_learns_a_piped_text_and_reports(plait_command):
    text = builtin_text()[:5000].replace("e", "é")
    env = os.environ | {"PYTHONIOENCODING": "ascii", "TERM": "dumb"}
    result = plait_command(
        "demo", "--text", "/dev/stdin", "--steps", 10, input=text.encode("utf-16"), env=env
    )
    assert result.returncode == 0, result.stderr.decode()
    report = re.search(
        r"5,000 characters: 2 ranks, backend plait\n.*step 10/10 .*"
        r"Validation loss: (\S+) on 499 .*Sample:\n.{400}\n\n"
        r"Step time: Plait [\d.]+ ms, Gloo [\d.]+ ms",
        result.stdout.decode(),
        re.DOTALL,
    )
    assert report, result.stdout.decode()
    assert float(report[1]) < math.log(len(set(text))) - 0.5
