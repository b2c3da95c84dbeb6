"""The examples for Hugging Face's Trainer and for Lightning give the same losses as on Gloo."""

import re
import sys

import pytest

from example_jobs import EXAMPLES
from ranks import run_command

from .jobs import fork


def losses_of(*arguments):
    _, output = run_command(sys.executable, *arguments, GLOO_SOCKET_IFNAME="lo")
    (summary,) = re.findall(r"training loss .* ms a step", output)
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", summary)], output


@pytest.fixture
def tiny_gpt(tmp_path, needs_packages):
    """A folder with an untrained model whose tokens are bytes."""
    needs_packages("accelerate", "transformers")

    def save(*_):
        import transformers

        tokenizer = transformers.ByT5Tokenizer()
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 1, "bos_token_id": 1, "eos_token_id": 1}
        config = transformers.GPT2Config(vocab_size=len(tokenizer), **sizes)
        for part in (tokenizer, transformers.GPT2LMHeadModel(config)):
            part.save_pretrained(tmp_path)

    fork(1, save)  # Keeps transformers out of this process, from which later tests fork.
    return tmp_path


def test_trainer_gives_the_losses_that_it_gives_on_gloo(tiny_gpt):
    words = ["-n", 2, EXAMPLES / "hugging_face_trainer.py", "--model", tiny_gpt]
    losses, output = losses_of("-m", "plait", "run", "--replace-gloo", *words)
    assert "in place of Gloo" in output
    assert losses == pytest.approx(losses_of("-m", "plait", "run", *words)[0], abs=1e-5)


def test_lightning_gives_the_loss_that_it_gives_on_gloo(needs_packages):
    needs_packages("lightning")
    words = [EXAMPLES / "lightning_trainer.py", "--epochs", 1]
    losses, output = losses_of(*words)
    assert "distributed_backend=plait" in output
    assert losses == pytest.approx(losses_of(*words, "--backend", "gloo")[0], abs=1e-5)
