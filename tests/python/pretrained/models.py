"""Tiny random language models, and the comparison of a pipeline with the unsplit model.

Import it only in a forked process: it imports Transformers, which later tests must not inherit.
"""

import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCABULARY = 64
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save_random(config, folder, **options):
    """Biases and norms are random too, and the weights large enough for each layer to matter."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, **options)
    return folder


def save_tiny(folder, kind="llama", max_shard_size="1GB", **settings):
    config = AutoConfig.for_model(kind, **SIZES | settings)
    return save_random(config, folder, max_shard_size=max_shard_size)


def whole(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def make_batch():
    """Rows padded on the left and on the right. The first has no label that counts."""
    ids = torch.randint(3, VOCABULARY, (6, 9), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    mask[1, :3] = mask[2, 5:] = mask[4, 8:] = 0
    labels = ids.masked_fill(mask == 0, -100)
    labels[0] = labels[1, :4] = labels[3, :6] = -100
    return {"input_ids": ids * mask, "attention_mask": mask}, labels


def make_prompts():
    batch, _ = make_batch()
    return {key: value[:, :5] for key, value in batch.items()}


def own_parameters(pipe):
    """By their names in the whole model."""
    return {name: p for stage in pipe.stages.values() for name, p in stage.named_parameters()}


def assert_same_gradients(pipe, model):
    for name, parameter in own_parameters(pipe).items():
        gradient, expected = parameter.grad, model.get_parameter(name).grad
        assert (gradient is None) == (expected is None), name
        if gradient is not None:
            gradient = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient
            tolerance = 1e-6 + 2e-4 * float(expected.abs().max())
            torch.testing.assert_close(gradient.cpu(), expected, rtol=0, atol=tolerance, msg=name)


def assert_same_step(pipe, model, rows=slice(None)):
    """The pipeline gets the batch's `rows`, and its replicas the rest."""
    batch, labels = make_batch()
    for parameter in (*pipe.parameters(), *model.parameters()):
        parameter.grad = None
    loss = pipe.step({key: value[rows] for key, value in batch.items()}, labels[rows])
    expected = model.train()(**batch, labels=labels, use_cache=False).loss
    expected.backward()
    torch.testing.assert_close(loss, expected.detach(), rtol=1e-5, atol=1e-5)
    assert_same_gradients(pipe, model)


def assert_same_tokens(pipe, model, **options):
    options = {"max_new_tokens": 6, "do_sample": False} | options
    tokens = pipe.generate(make_prompts(), **options)
    assert tokens.tolist() == model.eval().generate(**make_prompts(), **options).tolist()
    return tokens


def stored_keys(folder):
    return sorted(key for path in folder.glob("*.safetensors") for key in load_file(path))
