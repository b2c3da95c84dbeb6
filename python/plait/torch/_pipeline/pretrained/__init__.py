"""Pipeline.from_pretrained: Hugging Face's causal language models in stages."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "plait: Pipeline.from_pretrained needs Transformers: pip install 'plait[transformers]'",
        name="transformers",
    )
