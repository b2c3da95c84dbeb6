"""Answers a prompt with a Llama-style model whose layers are split among the ranks.

pip install transformers
plait run -n 2 examples/tensor_parallel_decoding.py --prompt "What is a plait?"

Each rank keeps some of every layer's attention heads and perceptron units. A token then takes two
small all_reduce calls a layer, so their latency matters more than their bandwidth.
"""

import argparse
import inspect
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed import _functional_collectives as functional


def own_share(units: int, width: int, group: dist.ProcessGroup) -> slice:
    """This rank's features, of `units` that have `width` each and must stay whole."""
    rank, ranks = group.rank(), group.size()
    return slice(units * rank // ranks * width, units * (rank + 1) // ranks * width)


def keep_outputs(layer: nn.Linear, share: slice) -> None:
    layer.weight = nn.Parameter(layer.weight[share].clone())
    if layer.bias is not None:
        layer.bias = nn.Parameter(layer.bias[share].clone())


def keep_inputs(layer: nn.Linear, share: slice, group: dist.ProcessGroup) -> None:
    """The layer's output is then a partial sum, which a hook completes."""
    layer.weight = nn.Parameter(layer.weight[:, share].clone())
    if layer.bias is not None and group.rank() != 0:
        nn.init.zeros_(layer.bias)

    def add_up(_layer: nn.Module, _inputs: object, output: torch.Tensor) -> Any:
        return functional.wait_tensor(functional.all_reduce(output, "sum", group))

    layer.register_forward_hook(add_up)


def split_layers(model: Any, group: dist.ProcessGroup) -> None:
    """Query heads stay with the key-value head that they share, so shares may be unequal."""
    heads = model.config.num_key_value_heads
    if group.size() > heads:
        raise SystemExit(f"the model has {heads} key-value heads, too few for {group.size()} ranks")
    for layer in model.model.layers:
        attention, perceptron = layer.self_attn, layer.mlp
        queries = own_share(heads, attention.q_proj.out_features // heads, group)
        keep_outputs(attention.q_proj, queries)
        for projection in (attention.k_proj, attention.v_proj):
            keep_outputs(projection, own_share(heads, attention.head_dim, group))
        keep_inputs(attention.o_proj, queries, group)
        units = own_share(perceptron.up_proj.out_features, 1, group)
        keep_outputs(perceptron.gate_proj, units)
        keep_outputs(perceptron.up_proj, units)
        keep_inputs(perceptron.down_proj, units, group)


@torch.no_grad()
def decode(model: Any, tokens: torch.Tensor) -> Iterator[int]:
    """Yields the likeliest next token for ever. All ranks get the same bits, and so agree on it."""
    # Older versions of Transformers have another name for this argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = {name: transformers.DynamicCache(config=model.config)}
    while True:
        tokens = model(tokens, **cache, use_cache=True, logits_to_keep=1).logits.argmax(-1)
        yield int(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description="Decode with tensor parallelism.")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
    parser.add_argument("--backend", default="plait")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")

    dist.init_process_group(options.backend)
    assert dist.group.WORLD is not None
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        parser.error(f"--model {options.model!r} is no model's name or folder: {error}")
    split_layers(model, dist.group.WORLD)

    text = options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    answer, seconds = [], []
    start = time.perf_counter()
    for token in decode(model, tokenizer(text, return_tensors="pt").input_ids):
        answer.append(token)
        seconds.append(time.perf_counter() - start)
        start = time.perf_counter()
        if token == tokenizer.eos_token_id or len(answer) == options.tokens:
            break

    if dist.get_rank() == 0:
        print(repr(tokenizer.decode(answer, skip_special_tokens=True)))
        print(f"{len(answer)} tokens, {1e3 * statistics.median(seconds):.1f} ms a token")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
