"""The sections that run whole programs as a user would. They measure the installed Plait."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from unittest import mock

from harness import BenchError, SkipSectionError
from harness.build import REPOSITORY
from harness.environments import Command, model_folder, python_with, run
from harness.job import OVER_TCP
from harness.pytorch import require_torch, step_row
from harness.rows import Row, speed_ups
from harness.session import SIZES, Session
from plait.bench._measure import collect

_DEMO_STEPS = 2000  # As in nanoGPT's recipe for CPUs.
_TRAINER_STEPS = 8


def _find(pattern: str, command: Command) -> re.Match[str]:
    """Runs the command and searches its output. Prints the match, for its extra digits."""
    done = run(command)
    found = re.search(pattern, done.stdout)
    if done.returncode or not found:
        output = (done.stdout + done.stderr)[-4000:]
        raise BenchError(f"this failed: {shlex.join(map(str, command))}\n{output}")
    print(found[0], file=sys.stderr)
    return found


def _against_gloo(commands: Mapping[str, Command], ranks: int, rounds: int) -> Iterator[Row]:
    """Each command prints its losses and its step time in one line."""
    times: dict[str, list[float]] = {name: [] for name in commands}
    differences = []
    turns = list(commands.items())
    for _ in range(rounds):
        losses = []
        for name, command in turns:
            print(f"{name}: ", end="", file=sys.stderr, flush=True)
            summary = _find(r"training loss .* ([\d.]+) ms a step", command)
            times[name].append(float(summary[1]) / 1e3)
            losses.append([float(loss) for loss in re.findall(r"loss ([^\s,]+)", summary[0])])
        differences.append(sum(1e6 * abs(a - b) for a, b in zip(*losses, strict=True)))
        turns.reverse()
    yield Row("step, speed-up", ranks, 0, speed_ups(times, "plait", ["gloo"]), round_seconds=times)
    yield Row("losses differ, millionths", ranks, 0, differences, at_most=0)


def import_cost(_: Session) -> Iterator[Row]:
    require_torch()
    median = _find(r"([\d.]+) ms.*", [sys.executable, REPOSITORY / "bench/import_cost.py"])
    yield Row("import torch", 1, 0, [float(median[1])], at_most=5)


def _require_text(text: Path | None) -> Path:
    require_torch()
    if text is None or not text.is_file():
        raise SkipSectionError(
            f"{f'{text} is no file' if text else 'it needs a text'}; give one with --text FILE. "
            "The documented loss is for data/tinyshakespeare/input.txt of "
            "github.com/karpathy/char-rnn"
        )
    return text


def demo(session: Session, *, text: Path | None, steps: int | None) -> Iterator[Row]:
    """Runs once, because its seed fixes the loss."""
    text = _require_text(text)
    steps = steps or _DEMO_STEPS
    for ranks in session.ranks or [2]:
        options = ["--text", str(text), "--steps", str(steps), "--ranks", str(ranks)]
        loss = _find(
            r"Validation loss\S* ([\d.]+)", [sys.executable, "-m", "plait", "demo", *options]
        )
        yield Row(f"{steps:,} steps on {text.name}", ranks, 0, [float(loss[1])])


def compressed_demo(session: Session, *, text: Path | None, steps: int | None) -> Iterator[Row]:
    """Without shared memory each rank is a host of its own, so all gradients are compressed."""
    script = str(REPOSITORY / "bench/compressed_training.py")
    arguments = [script, str(_require_text(text)), str(steps or _DEMO_STEPS)]
    for ranks in session.ranks or [2]:
        with mock.patch.dict(os.environ, OVER_TCP):
            losses = collect(arguments, ranks)
        for compress, loss in losses.items():
            extra = [1000 * abs(loss - losses["none"])]
            limit = None if compress == "none" else 20
            yield Row(f"{compress}: {loss:.4f}", ranks, 0, extra, at_most=limit)


def trainer(session: Session, *, model: str, steps: int | None) -> Iterator[Row]:
    python = python_with(["transformers", "accelerate"], session)
    script = REPOSITORY / "examples/hugging_face_trainer.py"
    options = ["--model", model_folder(model, python, session)]
    options += ["--steps", str(max(2, steps or _TRAINER_STEPS))]
    for ranks in session.ranks or [2]:
        launcher: Command = [python, "-m", "plait", "run", "-n", str(ranks)]
        commands = {
            "plait": [*launcher, "--replace-gloo", script, *options],
            "gloo": [*launcher, script, *options],
        }
        yield from _against_gloo(commands, ranks, session.rounds)


def deepspeed(session: Session) -> Iterator[Row]:
    python = python_with(["deepspeed", "setuptools"], session)
    sizes = session.sizes or SIZES[:-1]
    plan = json.dumps({"sizes": sizes, "rounds": session.rounds, "deepspeed": True})
    for ranks in session.ranks or [2]:
        script = str(REPOSITORY / "bench/tensor_calls.py")
        for dtype, size, times in collect([script, plan], ranks, python):
            ratios = speed_ups(times, "plait", ["deepspeed"])
            yield Row(dtype, ranks, size, ratios, at_least=1, round_seconds=times)


def decode(session: Session) -> Iterator[Row]:
    python = python_with(["transformers"], session)
    for ranks in session.ranks or [2]:
        script = str(REPOSITORY / "bench/decode_step.py")
        yield step_row(
            "token", ranks, collect([script, str(session.rounds)], ranks, python), "fake"
        )


def lightning(session: Session) -> Iterator[Row]:
    command = [python_with(["lightning"], session), REPOSITORY / "examples/lightning_trainer.py"]
    commands = {backend: [*command, "--backend", backend] for backend in ("plait", "gloo")}
    yield from _against_gloo(commands, 2, session.rounds)
