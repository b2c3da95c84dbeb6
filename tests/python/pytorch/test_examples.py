"""The examples for Hugging Face's models and for Lightning give their references' results."""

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


def test_tensor_parallel_decoding_gives_the_tokens_of_the_whole_model(tmp_path, needs_packages):
    needs_packages("transformers")

    def save_and_decode(*_):
        import torch
        import transformers

        torch.manual_seed(0)
        tokenizer = transformers.ByT5Tokenizer()
        sizes = {"hidden_size": 48, "intermediate_size": 35, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "attention_bias": True}
        config = transformers.LlamaConfig(
            vocab_size=128, initializer_range=0.3, eos_token_id=1, **sizes, **heads
        )
        model = transformers.LlamaForCausalLM(config)
        torch.nn.init.normal_(model.model.layers[0].self_attn.o_proj.bias)
        for part in (tokenizer, model):
            part.save_pretrained(tmp_path)
        prompt = tokenizer("Hello", return_tensors="pt").input_ids
        tokens = model.generate(prompt, max_new_tokens=12)[0, prompt.shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    (expected,) = fork(1, save_and_decode)
    assert len(expected) > 5
    words = ["--model", tmp_path, "--prompt", "Hello", "--tokens", 12]
    script = EXAMPLES / "tensor_parallel_decoding.py"
    assert (
        repr(expected)
        in run_command(sys.executable, "-m", "plait", "run", "-n", 2, script, *words)[1]
    )


def test_lightning_gives_the_loss_that_it_gives_on_gloo(needs_packages):
    needs_packages("lightning")
    words = [EXAMPLES / "lightning_trainer.py", "--epochs", 1]
    losses, output = losses_of(*words)
    assert "distributed_backend=plait" in output
    assert losses == pytest.approx(losses_of(*words, "--backend", "gloo")[0], abs=1e-5)
