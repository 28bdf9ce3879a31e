"""Whether a model is all that its config says, so that the config and weights rebuild it."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import nn

from vitpe_interp.hooks.point import HookPoint
from vitpe_interp.model.linear import Linear
from vitpe_interp.model.network import Network


def require_as_configured(model: Network, doing: str, but: Collection[str] = ()) -> None:
    """Raise unless `cfg` would rebuild every module, `but` for those with these names."""
    with torch.device("meta"):
        built = dict(Network(replace(model.cfg, pos_encoding="none")).named_modules())
    own = {path: m for path, m in model.named_modules() if not path.startswith("position.")}
    skipped = {"", "position", "position.schemes", *but}
    if _has_code(model):
        raise ValueError(f"{doing} a config and weights, and the model has a PyTorch hook.")
    for path in sorted((built.keys() | own.keys()) - skipped):
        if _outline(own.get(path)) != _outline(built.get(path)):
            raise ValueError(
                f"{doing} a config and weights, and model.{path} is not what the config "
                "builds, or has a PyTorch hook. Work with model.state_dict() instead."
            )


def _outline(module: nn.Module | None) -> object:
    """What a module computes, but for the values of its weights."""
    if module is None:
        return None
    shapes = {name: weight.shape for name, weight in module.named_parameters(recurse=False)}
    settings = {k: v for k, v in vars(module).items() if k in ("activation", "eps", "kind")}
    settings |= {k: v.sizes for k, v in vars(module).items() if isinstance(v, HookPoint)}
    return (
        Linear if type(module) is nn.Linear else type(module),
        shapes,
        settings,
        _has_code(module),
    )


def _has_code(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
