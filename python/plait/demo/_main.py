"""The demo from start to end, as each rank runs it. Only rank 0 prints."""

import io
import sys
import unicodedata

import torch
import torch.distributed as dist
from rich.console import Console
from torch import nn

from plait._text import counted
from plait.demo._corpus import Corpus
from plait.demo._model import generate, make_gpt
from plait.demo._progress import show_progress
from plait.demo._recipe import CONTEXT, SEED, learning_rate
from plait.demo._training import Trainer, time_steps, validate

_SAMPLE_CHARACTERS = 400
_TIMED_ROUNDS = 40


def _train(model: nn.Module, corpus: Corpus, steps: int, console: Console) -> None:
    trainer = Trainer(model, corpus)
    show_progress(
        (trainer.step(learning_rate(step, steps)) for step in range(steps)), steps, console
    )


def _sample(model: nn.Module, corpus: Corpus) -> str:
    """Continues the training text, without control characters, which a terminal would obey."""
    text = corpus.decode(generate(model, corpus.training[-CONTEXT:], _SAMPLE_CHARACTERS, CONTEXT))
    return "".join(c for c in text if c in "\n\t" or unicodedata.category(c) != "Cc")


def _compare(model: nn.Module, corpus: Corpus, rounds: int) -> str:
    gloo = dist.new_group(backend="gloo")
    assert isinstance(gloo, dist.ProcessGroup)  # Every rank is a member.
    seconds = time_steps(model, corpus, {"Plait": None, "Gloo": gloo}, rounds)
    return ", ".join(f"{name} {1000 * value:.1f} ms" for name, value in seconds.items())


def run_demo(text: str, steps: int) -> None:
    dist.init_process_group("plait")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The locale may lack the text's characters.
    prints = dist.get_rank() == 0
    console = Console(quiet=not prints, highlight=False, soft_wrap=True)
    corpus = Corpus(text)
    torch.manual_seed(SEED)
    model = make_gpt(len(corpus.alphabet), CONTEXT)
    ranks = dist.get_world_size()
    console.print(
        f"Training a GPT of {sum(p.numel() for p in model.parameters()):,} parameters on "
        f"{len(text):,} characters: {counted(ranks, 'rank')}, backend plait"
    )
    _train(model, corpus, steps, console)
    loss, characters = validate(model, corpus)
    console.print(f"\n[bold]Validation loss:[/] {loss:.3f} on {characters:,} held-out characters")
    if prints:
        console.print("\n[bold]Sample:[/]")
        console.out(_sample(model, corpus), highlight=False)
    rounds = min(_TIMED_ROUNDS, steps)
    times = _compare(model, corpus, rounds)
    console.print(f"\n[bold]Step time:[/] {times} (medians of {rounds} interleaved steps)")
    dist.destroy_process_group()
