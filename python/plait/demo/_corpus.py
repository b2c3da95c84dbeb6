"""A text as tokens, one a character, and the batches drawn from it."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from plait.demo._recipe import BATCH_SIZE, CONTEXT, SEED

Batch = tuple[Tensor, Tensor]  # Inputs and targets, each of shape (rows, CONTEXT).

PADDING = -100  # The target that cross_entropy ignores.
_MAX_VALIDATION_ROWS = 4096


class Corpus:
    """The tokens of a text. The last tenth is held out for validation."""

    def __init__(self, text: str) -> None:
        self.alphabet = "".join(sorted(set(text)))
        token_of = np.zeros(ord(self.alphabet[-1]) + 1, np.int32)
        token_of[[ord(character) for character in self.alphabet]] = range(len(self.alphabet))
        tokens = torch.from_numpy(token_of[np.frombuffer(text.encode("utf-32-le"), "<u4")])
        split = len(tokens) * 9 // 10
        self.training, self.held_out = tokens[:split], tokens[split:]

    def decode(self, tokens: Tensor) -> str:
        return "".join(self.alphabet[token] for token in tokens.tolist())

    def training_batches(self) -> Iterator[Batch]:
        """Random windows without end: the same ones on every rank, and from every call."""
        generator = torch.Generator().manual_seed(SEED)
        while True:
            yield self._draw(generator)

    def training_batch(self, step: int) -> Batch:
        """Random windows that depend on `step` alone, for a rank that starts at any step."""
        return self._draw(torch.Generator().manual_seed(SEED + step))

    def _draw(self, generator: torch.Generator) -> Batch:
        windows = self.training.unfold(0, CONTEXT + 1, 1)
        rows = windows[torch.randint(len(windows), (BATCH_SIZE,), generator=generator)].long()
        return rows[:, :-1], rows[:, 1:]

    def validation_rows(self) -> Batch:
        """Each held-out character after the first is a target once; a long text is thinned."""
        padding = (0, -(len(self.held_out) - 1) % CONTEXT)
        inputs = torch.nn.functional.pad(self.held_out[:-1], padding).view(-1, CONTEXT)
        targets = torch.nn.functional.pad(self.held_out[1:], padding, value=PADDING)
        stride = -(-len(inputs) // _MAX_VALIDATION_ROWS)
        return inputs[::stride].long(), targets.view(-1, CONTEXT)[::stride].long()
