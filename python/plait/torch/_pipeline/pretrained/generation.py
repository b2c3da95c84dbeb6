"""generate(): each micro-batch of prompts goes round a loop through all stages, once a token."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from plait._errors import ArgumentError
from plait.pipeline import Firing, Graph
from plait.torch._pipeline.batches import map_tensors, split_inputs
from plait.torch._pipeline.pretrained.caches import StageCache
from plait.torch._pipeline.pretrained.decoding import Decoder, infer_mask
from plait.torch._pipeline.pretrained.model_stage import read_batch

# A micro-batch between nodes: its "tokens" so far, the prompt's "mask", a "seed", whether it has
# "ended", and within a round the "hidden" states and which micro-batches are still "running".
_Message = dict[str, Any]

RESULT = "tokens of rank {}"


class Generation:
    """The functions of the graph's nodes on one rank, and what they keep during a call."""

    def __init__(self, model: Any, stages: Mapping[int, nn.Module], count: int) -> None:
        self._model = model
        self._stages = stages
        self._count = count
        self._caches: dict[int, dict[int, StageCache]] = {index: {} for index in stages}
        self._decoders: dict[int, Decoder] = {}
        self._running: set[int] = set()
        self._prompts: list[_Message] = []
        self._config: Any = None

    def graph(self, rank_of: Callable[[int], int], ranks: int) -> Graph:
        graph, first = Graph(), rank_of(0)
        in_flight = 2 * self._count
        source = graph.source("prompts", lambda f: self._prompts[f.microbatch], rank=first)
        previous = loop = graph.loop("ended", self._has_ended, rank=first)
        graph.connect(source, loop)
        for index in range(self._count):
            run = partial(self._run_stage, index)
            node = graph.compute(
                f"stage {index} generate", run, rank=rank_of(index), priority=index
            )
            graph.connect(previous, node, buffer=in_flight)
            previous = node
        graph.connect(previous, loop, buffer=in_flight)
        finished = graph.compute("finished", lambda _, message: message["tokens"], rank=first)
        graph.connect(loop, finished, buffer=None)
        for rank in range(ranks):
            graph.connect(finished, graph.sink(RESULT.format(rank), lambda _, x: x, rank=rank))
        return graph

    def begin(self, config: Any, inputs: Any, microbatches: int) -> int | None:
        """On the first stage's rank, cuts the prompts and returns into how many parts."""
        self._config = config
        if 0 not in self._stages:
            return None
        if not isinstance(inputs, list):
            inputs = split_inputs(_read_prompts(inputs), microbatches)[0]
        self._prompts = [self._first_message(_read_prompts(each)) for each in inputs]
        return len(self._prompts)

    def end(self) -> None:
        self._caches = {index: {} for index in self._stages}
        self._decoders, self._running, self._prompts = {}, set(), []

    def _first_message(self, batch: dict[str, Tensor]) -> _Message:
        tokens = batch["input_ids"].cpu().long()
        mask = batch.get("attention_mask", infer_mask(self._config, tokens)).cpu().long()
        if mask.shape != tokens.shape or not mask[:, -1].all():
            raise ArgumentError(
                "plait: attention_mask must have the shape of input_ids, and prompts must be "
                'padded on the left: give the tokenizer padding_side="left"'
            )
        copies = self._config.num_return_sequences or 1
        return {
            "tokens": tokens.repeat_interleave(copies, 0),
            "mask": mask.repeat_interleave(copies, 0),
            "seed": int(torch.randint(2**62, (), device="cpu")) if self._config.do_sample else 0,
            "ended": False,
        }

    def _has_ended(self, firing: Firing, message: _Message) -> bool:
        (self._running.discard if message["ended"] else self._running.add)(firing.microbatch)
        return bool(message["ended"])

    def _run_stage(self, index: int, firing: Firing, message: _Message) -> _Message:
        stage, caches = self._stages[index], self._caches[index]
        running = sorted(self._running) if index == 0 else message["running"]
        # Messages keep their order, so what the first stage has seen end will not come again.
        for ended in caches.keys() - running:
            del caches[ended]
        uses_cache = self._config.use_cache and self._model._supports_default_dynamic_cache()
        if uses_cache and firing.iteration == 0:
            caches[firing.microbatch] = StageCache(self._model.config)
        cache = caches.get(firing.microbatch)

        tokens = message["tokens"]
        mask = nn.functional.pad(message["mask"], (0, firing.iteration), value=1)
        new = 1 if cache and firing.iteration else tokens.shape[1]
        batch = {
            "input_ids": tokens[:, -new:],
            "attention_mask": mask,
            "position_ids": (mask.cumsum(1) - 1).masked_fill(mask == 0, 0)[:, -new:],
        }
        device = next(stage.parameters()).device
        values = map_tensors(lambda tensor: tensor.to(device), (batch, message.get("hidden")))
        output = stage(*values, cache and cache.cache, logits_to_keep=1)
        if cache:
            cache.advance(new)
        if index < self._count - 1:
            return message | {"hidden": output[1], "running": running}
        return self._choose_tokens(firing, message, output[0])

    def _choose_tokens(self, firing: Firing, message: _Message, logits: Tensor) -> _Message:
        tokens, mask, seed = message["tokens"], message["mask"], message["seed"]
        if firing.iteration == 0:
            decoder = Decoder(self._model, self._config, tokens, mask, seed, logits.device)
            self._decoders[firing.microbatch] = decoder
        tokens, ended = self._decoders[firing.microbatch].extend(logits)
        return {"tokens": tokens, "mask": mask, "seed": seed, "ended": ended}


def _read_prompts(inputs: Any) -> dict[str, Tensor]:
    return read_batch(inputs, ("input_ids", "attention_mask"))


def join_rows(config: Any, parts: list[Tensor]) -> Tensor:
    """Pads the micro-batches that ended early."""
    longest = max(part.shape[1] for part in parts)
    pad = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
    return torch.cat([nn.functional.pad(p, (0, longest - p.shape[1]), value=pad) for p in parts])
