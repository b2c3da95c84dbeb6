"""Imports once, for all forked ranks, what PyTorch loads at a first backward or checkpoint."""

import contextlib

with contextlib.suppress(ImportError):
    import torch._dynamo
    import torch.fx.experimental.symbolic_shapes  # noqa: F401

    import plait.torch._pipeline  # noqa: F401
