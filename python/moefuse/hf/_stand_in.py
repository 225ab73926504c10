"""A stand-in for a module, which knows nothing but some `Facts` about it.

Whatever is found out by running the module's code on it follows from those facts alone. So it can
be remembered by them, and torch.compile, which sees them being read, guards on them.
"""

from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.fx.experimental.symbolic_shapes import guard_scalar
from transformers import PreTrainedConfig

Path = tuple[str, ...]
"""Names of attributes, from the module on."""
Fact = tuple[str, Any]
"""What kind of thing is there: a "value", a "method" and its function, a module or config, which is
an "object" with facts of its own, anything else, which is "opaque", or nothing: "absent"."""
Facts = tuple[tuple[Path, Fact], ...]


class Needs(BaseException):
    """A stand-in lacks the fact at this path. No code of the module's is meant to catch it."""


def read_fact(module: nn.Module, path: Path) -> Fact:
    owner = module
    for name in path[:-1]:
        owner = getattr(owner, name)
    if not hasattr(owner, path[-1]):
        return "absent", None
    value = getattr(owner, path[-1])
    if isinstance(value, (int, float)):
        return "value", guard_scalar(value)
    if isinstance(value, MethodType):
        return ("method", value.__func__) if value.__self__ is owner else ("opaque", None)
    if value is None or isinstance(value, (str, type, FunctionType, BuiltinFunctionType)):
        return "value", value
    if isinstance(value, partial):
        return ("opaque", None) if value.args else ("value", value)
    if isinstance(value, nn.Module) and not (value._forward_hooks or value._forward_pre_hooks):
        return "object", None
    return "object" if isinstance(value, PreTrainedConfig) else "opaque", None


def stand_in(facts: Facts, path: Path = ()) -> Any:
    known = dict(facts)

    class StandIn:
        def __getattribute__(self, name: str) -> Any:
            if (own := (*path, name)) not in known:
                raise Needs(*own)
            kind, value = known[own]
            if kind in ("absent", "opaque"):
                raise AttributeError(name) if kind == "absent" else TypeError(f"{name} is opaque")
            if kind == "object":
                return stand_in(facts, own)
            return MethodType(value, self) if kind == "method" else value

        def __call__(self, *arguments: Any, **keywords: Any) -> Any:
            return self.forward(*arguments, **keywords)

    return StandIn()
