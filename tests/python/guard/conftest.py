"""Prepares this process for forking guarded ranks."""

import pytest

import plait.torch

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
