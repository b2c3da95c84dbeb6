"""Prepares this process for forking ranks that use the PyTorch backend."""

import pytest

import plait.torch

pytest.importorskip("torch")


@pytest.fixture(scope="package", autouse=True)
def _adapter():
    """Builds and loads the adapter once, for all forked ranks."""
    plait.torch.build_adapter()
    from plait.torch import _backend  # noqa: F401
