"""A rank of run.py's compress-demo section: `compressed_training.py TEXT STEPS FOLDER`.

Trains the GPT of `plait demo` with each compression and without, and gives the validation losses.
"""

import sys
from pathlib import Path

import torch
import turns

import plait.torch
from plait.demo._corpus import Corpus
from plait.demo._model import make_gpt
from plait.demo._recipe import CONTEXT, SEED, learning_rate
from plait.demo._text import read_text
from plait.demo._training import Trainer, validate


def final_loss(corpus: Corpus, steps: int, compress: str) -> float:
    torch.manual_seed(SEED)
    model = make_gpt(len(corpus.alphabet), CONTEXT)
    trainer = Trainer(model, corpus)
    if compress != "none":
        state = plait.torch.CompressionState(compress)
        trainer.model.register_comm_hook(state, plait.torch.compress_hook)
    for step in range(steps):
        trainer.step(learning_rate(step, steps))
    return validate(model, corpus)[0]


def main(text: Path, steps: int, folder: Path) -> None:
    api = turns.join(folder)
    corpus = Corpus(read_text(text))
    losses = {each: final_loss(corpus, steps, each) for each in ("none", "bfloat16", "int8")}
    turns.finish(api, folder, losses)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
