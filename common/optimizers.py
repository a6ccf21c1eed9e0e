"""Several optimizers as one, and an optimizer's state as a checkpoint holds it."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn


class Combined(torch.optim.Optimizer):
    """Goes wherever one optimizer does: all its members are scheduled, stepped, saved and resumed together."""

    def __init__(self, *optimizers: torch.optim.Optimizer) -> None:  # The members hold all the state.
        self.members = [member for optimizer in optimizers for member in members(optimizer)]
        self.param_groups = [group for member in self.members for group in member.param_groups]

    def step(self, closure: Any = None) -> Any:
        for member in self.members:
            member.step(closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.members:
            member.zero_grad(set_to_none)


def members(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    return optimizer.members if isinstance(optimizer, Combined) else [optimizer]


def parameters_of(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_by_name(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[str, dict[str, Any]]:
    """The live state, of those parameters that have any. Rates and decay are left out: the settings own them."""
    state = {parameter: its for member in members(optimizer) for parameter, its in member.state.items() if its}
    return {name: state[parameter] for name, parameter in model.named_parameters() if parameter in state}


def allocate_state(optimizer: torch.optim.Optimizer, model: nn.Module, names: Collection[str]) -> None:
    """Make room for the stored state of the named parameters. It spoils the weights, so load those afterwards.

    An optimizer makes a parameter's state at the first step in which it has a gradient, and in no other way.
    """
    held = set(parameters_of(optimizer))
    for name, parameter in model.named_parameters():
        if name in names and parameter in held:
            parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
