"""Writes a checkpoint from all ranks, so that the folder always holds the old or the new one.

Each rank writes shards into a hidden subfolder. When all are on the disk, the first rank moves them
out under names that are not in use. Replacing the index then switches to the new checkpoint, and
only after that are the old files removed.
"""

import copy
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from plait._errors import ArgumentError
from plait._files import sync_to_disk
from plait.torch._pipeline.dtensors import is_dtensor, whole
from plait.torch._pipeline.pretrained.conversions import to_checkpoint
from plait.torch._pipeline.pretrained.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter
from plait.torch._pipeline.pretrained.opening import Opened

_STAGING = ".plait-saving-"
_SHARD = re.compile(r"model(-[0-9a-f]{8})?-\d{5}-of-\d{5}\.safetensors")
_SHARD_BYTES = 5 * 10**9
# A shard also ends when the copies made for it reach this share of the rank's weights.
_COPIED_SHARE = 0.1

_Tensors = dict[str, Tensor]


def save(
    opened: Opened,
    folder: Any,
    position: int | None,
    together: Callable[[Callable[[], Any]], list[Any]],
) -> None:
    """`position` is the rank's place in the replica that writes, and None in the others.

    `together(work)` runs `work` on all ranks, and returns the results from this rank's replica.
    """
    leads = position == 0

    def prepare() -> str | None:
        if not isinstance(folder, (str, os.PathLike)):
            raise ArgumentError(f"plait: folder must be a path, not a {type(folder).__name__}")
        _require_known_weights(opened)
        return _make_staging(opened, Path(folder)) if leads else None

    name = together(prepare)[0]
    staging = Path(folder, name or "")
    try:
        shards = together(lambda: _write(opened, staging, position))
        listed = [shard for own in shards for shard in own]
        together(lambda: _commit(opened, staging, listed) if leads else None)
    finally:
        if leads:
            shutil.rmtree(staging, ignore_errors=True)


def _require_known_weights(opened: Opened) -> None:
    known = {id(parameter) for parameter in opened.model.parameters()}
    changed = opened.names ^ opened.model.state_dict().keys()
    for stage in opened.stages:
        changed |= {name for name, each in stage.named_parameters() if id(each) not in known}
    if changed:
        raise ArgumentError(
            f"plait: {min(changed)} was added, renamed or replaced after the model was opened, so "
            "Transformers could not read it; save state_dict() instead"
        )


def _make_staging(opened: Opened, folder: Path) -> str:
    base = Path(opened.model.name_or_path)
    if opened.adapter and (folder / CONFIG_NAME).exists() and base.resolve() != folder.resolve():
        raise ArgumentError(
            f"plait: {folder} holds a whole model, which Transformers would take for the base of "
            "this adapter; choose another folder"
        )
    folder.mkdir(parents=True, exist_ok=True)
    for abandoned in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    name = _STAGING + secrets.token_hex(4)
    (folder / name).mkdir()
    return name


def _write(opened: Opened, staging: Path, position: int | None) -> list[tuple[str, list[str], int]]:
    """Returns the name, the keys and the bytes of each shard."""
    written: list[tuple[str, list[str], int]] = []
    shards = _adapter_shards(opened.adapter) if opened.adapter else _model_shards(opened)
    try:
        if position is None:
            return written
        if not staging.is_dir():
            raise ArgumentError(
                f"plait: this rank does not see what the first rank wrote to {staging.parent}; all "
                "ranks must give the same folder, on a file system that they share"
            )
        for tensors in filter(None, shards):
            name = f"{position}-{len(written)}"
            written.append((name, list(tensors), sum(each.nbytes for each in tensors.values())))
            _write_file(tensors, staging / name)
            tensors.clear()
        return written
    finally:
        for tensors in shards:  # Sharded weights are gathered by all their holders.
            tensors.clear()


def _adapter_shards(adapter: Adapter) -> Iterator[_Tensors]:
    yield {key: whole(tensor) for key, tensor in adapter.tensors().items()}


def _model_shards(opened: Opened) -> Iterator[_Tensors]:
    """The rank's tensors, in the layout and under the keys that they were loaded from."""
    repeated = {name for names in opened.ties for name in names[1:]}
    parts = []
    for path in opened.parts:
        state = opened.model.get_submodule(path).state_dict(prefix=f"{path}.")
        parts.append({name: tensor for name, tensor in state.items() if name not in repeated})
    own = [tensor for part in parts for tensor in part.values()]
    storages = {_storage(tensor) for tensor in own if not is_dtensor(tensor)}
    most_copied = _COPIED_SHARE * sum(tensor.nbytes for tensor in own)
    shard: _Tensors = {}
    size = copied = 0
    for part in parts:
        stored = to_checkpoint(opened.model, {n: whole(t) for n, t in part.items()})
        size += sum(tensor.nbytes for tensor in stored.values())
        copied += sum(
            tensor.nbytes
            for tensor in stored.values()
            if not (tensor.is_cpu and tensor.is_contiguous() and _storage(tensor) in storages)
        )
        shard |= stored
        del stored
        if size >= _SHARD_BYTES or copied >= most_copied:
            yield shard
            shard, size, copied = {}, 0, 0
    yield shard


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _write_file(tensors: _Tensors, path: Path) -> None:
    """Tied tensors are copied, since safetensors refuses two keys for the same memory."""
    seen, separate = set(), {}
    for key, tensor in tensors.items():
        tensor = tensor.contiguous()
        separate[key] = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
    save_file(separate, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask.
    sync_to_disk(path)


def _commit(opened: Opened, staging: Path, shards: list[Any]) -> None:
    if opened.adapter is None:
        return _commit_model(opened.model, staging, shards)
    merged = {key: t for name, _, _ in shards for key, t in load_file(staging / name).items()}
    _write_file(merged, staging / ADAPTER_WEIGHTS)
    opened.adapter.save_config(staging)
    sync_to_disk(staging / ADAPTER_CONFIG)
    for name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG):
        (staging / name).replace(staging.parent / name)
    sync_to_disk(staging.parent)


def _commit_model(model: Any, staging: Path, shards: list[Any]) -> None:
    folder = staging.parent
    endings = [f"-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    is_taken = any((folder / f"model{ending}").exists() for ending in endings)
    stem = f"model-{staging.name.removeprefix(_STAGING)}" if is_taken else "model"
    names = [stem + ending for ending in endings]
    index = {
        "metadata": {"total_size": sum(size for _, _, size in shards)},
        "weight_map": {k: n for n, (_, keys, _) in zip(names, shards, strict=True) for k in keys},
    }
    (staging / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if model._auto_class is not None:  # Its code came with the checkpoint.
        custom_object_save(model, staging, config)
    config.save_pretrained(staging)
    model.generation_config.save_pretrained(staging)
    descriptions = [path for path in staging.iterdir() if path.suffix in (".json", ".py")]
    for path in descriptions:
        sync_to_disk(path)

    for name, (written, _, _) in zip(names, shards, strict=True):
        (staging / written).replace(folder / name)
    sync_to_disk(folder)
    for path in descriptions:
        path.replace(folder / path.name)
    sync_to_disk(folder)
    # Transformers prefers a single file to an index, and puts an adapter on top of either.
    for name in (SAFE_WEIGHTS_NAME, ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        (folder / name).unlink(missing_ok=True)
    for path in folder.iterdir():
        if _SHARD.fullmatch(path.name) and path.name not in names:
            path.unlink()
    sync_to_disk(folder)
