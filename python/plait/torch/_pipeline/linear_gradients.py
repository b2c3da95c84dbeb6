"""Adds a linear layer's weight gradient straight into `.grad`, within the matrix product.

Autograd would write the product to a temporary of the weight's size, and then add that. Saving
this pays for what splitting a backward pass costs.
"""

from typing import Any

import torch
from torch import Tensor, nn


def accumulate(node: Any, positions: list[int], gradient: Tensor) -> bool:
    """Does the node's edges at `positions`. Returns False, having done nothing, unless the node is
    a plain linear layer's and those edges are its weight and its bias.
    """
    kind = type(node).__name__
    if type(gradient) is not Tensor or gradient.is_complex() or gradient.is_sparse:
        return False
    children = node.next_functions
    bias = None
    if kind == "MmBackward0" and positions == [1]:
        rows = node._saved_self
    elif kind == "AddmmBackward0" and positions in ([2], [0, 2]):
        rows = node._saved_mat1
        if node._saved_alpha != 1 or node._saved_beta != 1:
            return False
        if positions[0] == 0 and (bias := _plain_parameter(children[0][0], 1)) is None:
            return False
    else:
        return False
    transpose = children[-1][0]
    if type(transpose).__name__ != "TBackward0" or type(rows) is not Tensor:
        return False
    if (weight := _plain_parameter(transpose.next_functions[0][0], 2)) is None:
        return False
    if rows.layout is not torch.strided or (bias is not None and len(bias) != len(weight)):
        return False

    if weight.grad is None:
        weight.grad = gradient.t().mm(rows)
    else:
        weight.grad.addmm_(gradient.t(), rows)
    if bias is not None:
        total = gradient.sum(0)
        bias.grad = total if bias.grad is None else bias.grad.add_(total)
    return True


def _plain_parameter(node: Any, dimensions: int) -> Tensor | None:
    """The parameter that `node` accumulates into, unless it needs autograd for its hooks."""
    found = getattr(node, "variable", None)
    if type(found) is not nn.Parameter or found.dim() != dimensions or not found.is_contiguous():
        return None
    if found._backward_hooks or found._post_accumulate_grad_hooks or not found.requires_grad:
        return None
    gradient = found.grad
    if gradient is not None and (gradient.is_sparse or gradient.dtype != found.dtype):
        return None
    return found if getattr(found, "grad_dtype", found.dtype) == found.dtype else None
