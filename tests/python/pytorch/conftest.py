"""Prepares this process for forking ranks that use the PyTorch backend."""

import os

import pytest

import plait.torch

# Without this, an import that checks for a GPU initialises CUDA, which breaks it in forked ranks.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
pytest.importorskip("torch")


@pytest.fixture(scope="package", autouse=True)
def _adapter():
    """Builds and loads the adapter once, for all forked ranks."""
    plait.torch.build_adapter()
    from plait.torch import _backend  # noqa: F401
