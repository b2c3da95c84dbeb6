"""Learns word vectors (skip-gram with negative sampling) and prints nearest neighbours.

python examples/word_vectors.py
plait run -n 4 python examples/word_vectors.py --servers 1 --text book.txt --words king love

It needs no PyTorch: the gradients are three lines of NumPy.
"""

import argparse
import sys
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import plait
import plait.ps

DIM = 64
WINDOW = 5  # Words on each side.
NEGATIVES = 5  # For each word of the window.
BATCH = 512  # Positions in the text, for each worker.
NEIGHBOURS = 6

Tokens = NDArray[np.int64]


def read_text(path: Path | None, encoding: str) -> str:
    if path is None:
        from pydoc_data.topics import topics  # The English of Python's help().

        return "\n".join(topics[name] for name in sorted(topics))
    advice = "name its encoding with --encoding"
    try:
        text = path.read_text(encoding)
    except (OSError, LookupError) as error:
        sys.exit(f"cannot read {path}: {error}")
    except UnicodeError as error:
        sys.exit(f"cannot read {path}: {error}; {advice}")
    if "\0" in text:
        sys.exit(f"{path} holds NUL characters; if it is text, {advice}")
    return text


def split_words(text: str) -> list[str]:
    """Runs of letters and their marks, in any script."""
    text = unicodedata.normalize("NFKC", text).casefold()
    gaps = {ord(each): " " for each in set(text) if unicodedata.category(each)[0] not in "LM"}
    return text.translate(gaps).split()


def train(job: plait.ps.Job, tokens: Tokens, epochs: int) -> plait.ps.Table:
    optimizer = plait.ps.Adagrad(lr=0.1)
    words = job.table("words", DIM, optimizer=optimizer, init=plait.ps.Normal(std=1 / DIM))
    contexts = job.table("contexts", DIM, optimizer=optimizer, init=plait.ps.Zeros())
    shares = np.bincount(tokens) / len(tokens)
    noise = np.cumsum(shares**0.75)
    offsets = np.array([offset for offset in range(-WINDOW, WINDOW + 1) if offset])
    # All words of a window share the negatives, so each negative is weighted by their number.
    labels = np.array([1] * len(offsets) + [0] * NEGATIVES, np.float32)
    weights = np.array([1] * len(offsets) + [len(offsets)] * NEGATIVES, np.float32)
    own = np.random.default_rng([1, job.index])

    for epoch in range(epochs):
        common = np.random.default_rng([0, epoch])  # All workers subsample and shuffle alike.
        threshold = max(1e-3, 1 / len(shares))
        text = tokens[common.random(len(tokens)) < np.sqrt(threshold / shares[tokens])]
        losses = []
        batches = max(1, len(text) // (BATCH * job.num_workers))
        for batch in np.array_split(common.permutation(len(text)), batches):
            places = batch[job.index :: job.num_workers]
            negatives = np.searchsorted(noise, own.random((len(places), NEGATIVES)) * noise[-1])
            others = np.hstack([text[(places[:, None] + offsets) % len(text)], negatives])
            upcoming = contexts.prefetch(others)
            centres, around = words.pull(text[places]), upcoming.wait()

            scores = np.einsum("bd,bcd->bc", centres, around)
            errors = weights * (0.5 + 0.5 * np.tanh(scores / 2) - labels)
            words.push(text[places], np.einsum("bc,bcd->bd", errors, around))
            contexts.push(others, errors[:, :, None] * centres[:, None, :])
            job.step()
            losses.append(np.logaddexp(0, (1 - 2 * labels) * scores) @ weights / len(offsets))
        if job.is_first_worker:
            print(f"epoch {epoch + 1}: loss {np.concatenate(losses).mean():.3f}", flush=True)
    return words


def show_neighbours(words: plait.ps.Table, vocabulary: list[str], queries: list[str]) -> None:
    vectors = words.pull(np.arange(len(vocabulary)), create=False)
    vectors -= vectors.mean(axis=0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for query in queries:
        word = " ".join(split_words(query))
        if word not in vocabulary:
            print(f"{query}: is not in the text, or is too rare")
            continue
        nearest = np.argsort(-vectors @ vectors[vocabulary.index(word)])[1 : NEIGHBOURS + 1]
        print(f"{query}: {' '.join(vocabulary[index] for index in nearest)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="default: the text of Python's help()")
    parser.add_argument("--encoding", default="utf-8", help="default: %(default)s")
    parser.add_argument(
        "--words", nargs="+", help="whose neighbours to print; default: common ones"
    )
    parser.add_argument("--epochs", type=int, default=10, help="default: %(default)s")
    parser.add_argument("--min-count", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--servers", type=int, help="default: every rank serves and works")
    args = parser.parse_args()

    text = split_words(read_text(args.text, args.encoding))
    vocabulary = [word for word, count in Counter(text).most_common() if count >= args.min_count]
    if len(vocabulary) <= NEIGHBOURS:
        sys.exit(
            f"only {len(vocabulary)} words occur at least {args.min_count} times; "
            "give a longer text, or lower --min-count"
        )
    key_of = {word: key for key, word in enumerate(vocabulary)}
    tokens = np.array([key_of[word] for word in text if word in key_of])

    layout = "colocated" if args.servers is None else "block"
    with plait.ps.init(servers=args.servers, layout=layout) as job:
        if job.is_server:
            job.serve()
        if job.is_worker:
            words = train(job, tokens, args.epochs)
        if job.is_first_worker:
            print(f"{len(vocabulary)} words, from a text of {len(text)}")
            common = [word for word in vocabulary if len(word) > 5][:10] or vocabulary[:10]
            show_neighbours(words, vocabulary, args.words or common)


if __name__ == "__main__":
    main()
