"""Imports once, for all forked ranks, what PyTorch loads at a first backward or update."""

import pytest

try:
    import torch._dynamo
    import torch.fx.experimental.symbolic_shapes  # noqa: F401

    import plait.torch._elastic  # noqa: F401
except ModuleNotFoundError as error:
    if not error.name.startswith("torch"):
        raise
    collect_ignore_glob = ["test_*.py"]

pytest.register_assert_rewrite("elastic.jobs")
