"""Prepares this process for forking guarded ranks."""

import os

import pytest

import plait.torch

# Without this, an import that checks for a GPU initialises CUDA, which breaks it in forked ranks.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
pytest.importorskip("torch")


@pytest.fixture(scope="package", autouse=True)
def _adapter():
    """Loads, once for all forked ranks, the adapter and what an optimiser imports."""
    plait.torch.build_adapter()
    import torch._dynamo  # noqa: F401

    from plait.torch import _adapter  # noqa: F401


@pytest.fixture(params=["one host", "hosts"])
def where(request):
    return request.param
