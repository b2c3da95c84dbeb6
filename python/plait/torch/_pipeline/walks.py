"""Lists a module's submodules and parameters, as each step must, since the program may change them.

PyTorch's own generators also build every name, which takes as long as a small stage's passes.
"""

from torch import nn

from plait.torch._placeholder import Placeholder


def modules_in(module: nn.Module) -> list[nn.Module]:
    """In the order of module.modules()."""
    found: dict[int, nn.Module] = {}
    pending: list[nn.Module | None] = [module]
    while pending:
        if (layer := pending.pop()) is not None and id(layer) not in found:
            found[id(layer)] = layer
            pending += reversed(layer._modules.values())
    return list(found.values())


def parameters_in(modules: list[nn.Module]) -> list[nn.Parameter]:
    """Each once, and without the placeholders of tables."""
    found = {id(each): each for module in modules for each in module._parameters.values()}
    return [p for p in found.values() if p is not None and not isinstance(p, Placeholder)]
