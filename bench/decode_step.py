"""A rank of run.py's decode section: `decode_step.py ROUNDS FOLDER`.

Times a token of examples/tensor_parallel_decoding.py on Plait, Gloo and the `fake` backend. The
model has random weights and SmolLM2-135M's sizes, but heads that two or four ranks divide evenly.
"""

import runpy
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
import turns

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/tensor_parallel_decoding.py"))
CONFIG = transformers.LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=12,
    num_key_value_heads=4,
    tie_word_embeddings=True,
)
TOKENS_PER_ROUND = 20


class Decoder:
    def __init__(self, group: dist.ProcessGroup) -> None:
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(CONFIG).eval()
        EXAMPLE["split_layers"](model, group)
        self._stream = EXAMPLE["decode"](model, torch.arange(32)[None])
        self.tokens: list[int] = []

    def time_token(self) -> float:
        dist.barrier()
        start = time.perf_counter()
        self.tokens.append(next(self._stream))
        return time.perf_counter() - start


def main(rounds: int, folder: Path) -> None:
    api = turns.join(folder)
    groups = api.groups | {"fake": turns.fake_group()}
    decoders = {name: Decoder(group) for name, group in groups.items()}
    contenders = {name: decoder.time_token for name, decoder in decoders.items()}
    times = turns.time_in_turns(api, contenders, rounds, TOKENS_PER_ROUND)
    # With more ranks, Gloo adds in another order.
    assert api.size > 2 or decoders["plait"].tokens == decoders["gloo"].tokens
    turns.finish(api, folder, times)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
