"""The folder of checkpoints: when to save, writing in the background, and what to keep."""

import contextlib
import os
import re
import threading
import time
from pathlib import Path

from plait._errors import ArgumentError, summarize
from plait._files import sync_to_disk
from plait._state_codec import Snapshot
from plait._text import warn
from plait.torch._elastic import checkpoint_file
from plait.torch._elastic.state import TrainingState

_DEFAULT_SECONDS = 300
_CHECKPOINT = re.compile(r"elastic-([0-9]{9,18})\.safetensors")
_DRAFT = re.compile(r"elastic-([0-9]{9,18})\.[0-9a-f]{16}\.draft")


class Checkpoints:
    """One rank's access to the folder.

    Attributes:
        damaged: The files that could not be read. They do not count among those kept.
    """

    def __init__(self, folder: Path, every: int | None, state: TrainingState) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ArgumentError(
                f"plait: cannot use {folder} as the folder of checkpoints: {error.strerror}"
            ) from None
        self.folder = folder.absolute()
        self.damaged: set[Path] = set()
        self._every = every
        self._state = state
        self._writer: threading.Thread | None = None
        self._is_due = False
        self._due_at = time.monotonic() + _DEFAULT_SECONDS
        self._saved_step: int | None = None

    def saved(self) -> list[tuple[int, Path]]:
        """The checkpoints and their steps, the newest first."""
        return self._list(_CHECKPOINT)

    def remove_drafts(self, before_step: float) -> None:
        for step, path in self._list(_DRAFT):
            if step < before_step:
                _remove(path)

    def save_if_due(self) -> None:
        """Call it after each step. A save that falls due during another waits for a later step."""
        if self._every is None:
            self._is_due = time.monotonic() >= self._due_at
        elif self._state.step % self._every == 0:
            self._is_due = True
        if self._is_due and not (self._writer and self._writer.is_alive()):
            self._start()

    def save_and_wait(self) -> None:
        self.wait()
        if self._saved_step != self._state.step:
            self._start()
            self.wait()

    def wait(self) -> None:
        if self._writer is not None:
            self._writer.join()

    def _start(self) -> None:
        self._is_due, self._due_at = False, time.monotonic() + _DEFAULT_SECONDS
        step = self._state.step
        try:
            arguments = (step, self._state.capture().copy())
            writer = threading.Thread(target=self._save, args=arguments, name="plait-checkpoint")
            writer.start()
            self._writer = writer
        except Exception as error:
            self._report(step, summarize(error))

    def _save(self, step: int, snapshot: Snapshot) -> None:
        draft = self.folder / f"elastic-{step:09}.{os.urandom(8).hex()}.draft"
        path = self.folder / f"elastic-{step:09}.safetensors"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.remove_drafts(step)
            with draft.open("xb") as file:
                checkpoint_file.write(file, snapshot, self._state.description)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            sync_to_disk(self.folder)
        except OSError as error:
            _remove(draft)
            # A rank that was dropped may still be writing. Later saves remove its draft.
            others = [*self.saved(), *self._list(_DRAFT)]
            if not (isinstance(error, FileNotFoundError) and any(s >= step for s, _ in others)):
                self._report(step, error.strerror or str(error))
            return
        self._saved_step = step
        self.damaged.discard(path)
        self.remove_drafts(step + 1)
        earlier = [each for saved_step, each in self.saved() if saved_step < step]
        kept = next((each for each in earlier if each not in self.damaged), None)
        for each in earlier:
            if each != kept:
                _remove(each)

    def _report(self, step: int, cause: str) -> None:
        warn(f"cannot save step {step} in {self.folder}: {cause}; earlier checkpoints are kept")

    def _list(self, pattern: re.Pattern[str]) -> list[tuple[int, Path]]:
        try:
            paths = list(self.folder.iterdir())
        except OSError as error:
            warn(f"cannot list the checkpoints in {self.folder}: {error.strerror}")
            return []
        found = [(int(name[1]), path) for path in paths if (name := pattern.fullmatch(path.name))]
        return sorted(found, reverse=True)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
