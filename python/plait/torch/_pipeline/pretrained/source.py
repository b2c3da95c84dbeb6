"""A checkpoint in a folder or on a hub: its configuration, and its tensors one at a time."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from plait._errors import ArgumentError

# The arguments of Transformers' from_pretrained that say where files come from.
HUB_ARGUMENTS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_CHUNK_ELEMENTS = 1 << 19


def find_file(name: str, file: str, hub: dict[str, Any]) -> str | None:
    """Downloads the file if need be. None if the checkpoint has no such file."""
    if Path(name).is_file():
        raise ArgumentError(f"plait: {name} is a file; give the checkpoint's folder")
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise ArgumentError(f"plait: {name} is no folder")
    path: str | None = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
    return path


class Weights:
    """The safetensors files of a checkpoint. A shard is downloaded when it is first read.

    Attributes:
        files: Each tensor's file, by its key.
    """

    def __init__(self, name: str, hub: dict[str, Any]) -> None:
        self.name, self._hub = name, hub
        self._paths: dict[str, str] = {}
        self.files: dict[str, str]
        if single := find_file(name, SAFE_WEIGHTS_NAME, hub):
            self._paths[SAFE_WEIGHTS_NAME] = single
            with self._open(SAFE_WEIGHTS_NAME) as file:
                self.files = dict.fromkeys(file.keys(), SAFE_WEIGHTS_NAME)
        elif index := find_file(name, SAFE_WEIGHTS_INDEX_NAME, hub):
            try:
                self.files = json.loads(Path(index).read_bytes())["weight_map"]
            except (ValueError, KeyError, TypeError) as error:
                raise ArgumentError(f"plait: {index} is damaged: {error!r}") from None
        else:
            raise ArgumentError(
                f"plait: {name} has neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}; "
                "convert other formats with Transformers' from_pretrained and save_pretrained"
            )

    def first_float_type(self) -> torch.dtype:
        types = (self.describe(key).dtype for key in self.files)
        return next((each for each in types if each.is_floating_point), torch.float32)

    def read(self, key: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Needs little memory beyond the result, and leaves no page of the file mapped."""
        stored = self.describe(key)
        if stored.dtype == dtype:
            with self._open(self.files[key], "pread") as file:
                whole: Tensor = file.get_tensor(key)
            return whole.to(device)
        result = torch.empty_like(stored, dtype=dtype, device=device)
        self.read_into(key, result)
        return result

    def read_into(self, key: str, target: Tensor) -> None:
        """`target` must have the stored shape."""
        for rows in _chunks(target):
            target[rows] = self._read_rows(key, rows)

    def are_equal(self, key: str, other: str) -> bool:
        stored = self.describe(key)
        return stored.shape == self.describe(other).shape and all(
            self._read_rows(key, rows).equal(self._read_rows(other, rows))
            for rows in _chunks(stored)
        )

    def _read_rows(self, key: str, rows: Any) -> Tensor:
        """Maps the file anew, because touched pages count as memory until it is unmapped."""
        with self._open(self.files[key]) as file:
            part: Tensor = file.get_slice(key)[rows]
            return part

    def describe(self, key: str) -> Tensor:
        """A tensor of the stored shape and type, without data."""
        with self._open(self.files[key]) as file:
            if key not in file.keys():  # noqa: SIM118 (it is no dict)
                raise ArgumentError(f"plait: {self.files[key]} lacks {key}, against its index")
            return torch.empty_like(file.get_tensor(key), device="meta")

    def _open(self, file: str, backend: str = "mmap") -> Any:
        if file not in self._paths:
            if (path := find_file(self.name, file, self._hub)) is None:
                raise ArgumentError(f"plait: {self.name} lacks its shard {file}")
            self._paths[file] = path
        try:
            return safe_open(self._paths[file], "pt", backend=backend)
        except SafetensorError as error:
            if starts_with(self._paths[file], b"version https://git-lfs"):
                raise ArgumentError(
                    f"plait: {self._paths[file]} is only a Git LFS pointer; run `git lfs pull`"
                ) from None
            raise ArgumentError(f"plait: {self._paths[file]} is damaged: {error}") from None


def starts_with(path: str, prefix: bytes) -> bool:
    with Path(path).open("rb") as file:
        return file.read(len(prefix)) == prefix


def _chunks(tensor: Tensor) -> list[Any]:
    if tensor.numel() <= _CHUNK_ELEMENTS:
        return [...]
    rows = len(tensor)
    step = max(1, _CHUNK_ELEMENTS * rows // tensor.numel())
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
