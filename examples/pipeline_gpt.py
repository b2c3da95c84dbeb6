"""Trains the demo's GPT in stages, then continues several prompts at once.

    plait run -n 2 python examples/pipeline_gpt.py [--steps 200]

It runs on 1 to 6 ranks. The first and the last stage share the embedding matrix.
"""

import argparse

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import plait
from plait.demo._corpus import Corpus
from plait.demo._model import make_gpt
from plait.demo._recipe import CONTEXT, learning_rate
from plait.demo._text import builtin_text
from plait.pipeline import Firing, Graph, Runner
from plait.torch import Pipeline, split_sequential

PROMPTS = ["The ", "A class ", "If the value ", "Python"]


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(stage: nn.Module, corpus: Corpus, steps: int, rank: int) -> None:
    optimizer = torch.optim.AdamW(stage.parameters(), betas=(0.9, 0.99))
    batches = corpus.training_batches()
    with Pipeline(stage, microbatches=4, loss_fn=token_loss) as pipe:
        for step in range(steps):
            optimizer.zero_grad()
            loss = pipe.step(*next(batches))
            pipe.clip_grad_norm_(1.0)
            optimizer.param_groups[0]["lr"] = learning_rate(step, steps)
            optimizer.step()
            if rank == 0 and step % 50 == 0:
                print(f"step {step}: loss {loss:.3f}")
        inputs, targets = corpus.validation_rows()
        loss = pipe.evaluate(inputs[:32], targets[:32])
    if rank == 0:
        print(f"held-out loss {loss:.3f}")


@torch.no_grad()
def generate(stage: nn.Module, prompts: list[Tensor], count: int, ranks: int) -> list[Tensor]:
    """Each prompt passes all stages once for each token. Other prompts use the idle stages."""

    def draw(_: Firing, logits: Tensor, tokens: Tensor) -> Tensor:
        return torch.cat([tokens, torch.multinomial((logits[0, -1] / 0.8).softmax(0), 1)])

    graph = Graph()
    source = graph.source("prompts", lambda firing: prompts[firing.microbatch])
    loop = graph.loop("long enough", lambda firing, _: firing.iteration == count)
    graph.connect(source, loop)
    last = graph.compute("stage 0", lambda _, tokens: stage(tokens[None, -CONTEXT:]))
    graph.connect(loop, last)
    for rank in range(1, ranks):
        previous, last = last, graph.compute(f"stage {rank}", lambda _, x: stage(x), rank=rank)
        graph.connect(previous, last)
    next_token = graph.compute("next token", draw, rank=ranks - 1)
    graph.connect(last, next_token)
    graph.connect(loop, next_token, buffer=len(prompts))
    graph.connect(next_token, loop, buffer=len(prompts))
    graph.connect(loop, graph.sink("texts", lambda _, tokens: tokens), buffer=len(prompts))
    with Runner(graph) as runner:
        return runner.step(len(prompts)).get("texts", [])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--characters", type=int, default=60, help="to add to each prompt")
    args = parser.parse_args()

    world = plait.init().world
    corpus = Corpus(builtin_text())
    torch.manual_seed(0)
    model = make_gpt(len(corpus.alphabet), CONTEXT)
    example = next(corpus.training_batches())[0][:3]
    stage = split_sequential(model, world.size, example)[world.rank]
    del model  # Frees the other ranks' layers.
    print(f"rank {world.rank} has layers {', '.join(name for name, _ in stage.named_children())}")

    train(stage, corpus, args.steps, world.rank)
    prompts = [torch.tensor([corpus.alphabet.index(c) for c in prompt]) for prompt in PROMPTS]
    for tokens in generate(stage, prompts, args.characters, world.size):
        print(repr(corpus.decode(tokens)))


if __name__ == "__main__":
    main()
