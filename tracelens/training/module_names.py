"""Module and parameter names as the model's author wrote them, whatever has wrapped them since."""

import re
from itertools import takewhile

_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_modules", "_parameters"})
_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.original$")
_TRACED_ROOT = re.compile(r"[LG]\['\w+'\]")
_TRACED_PART = re.compile(r"\['([^']+)'\]|(\w+)")


def plain_name(name: str) -> str:
    """`_orig_mod.layers.0.parametrizations.weight.original` gives `layers.0.weight`."""
    return _PARAMETRIZED.sub(r"\1", ".".join(part for part in name.split(".") if part not in _WRAPPERS))


def traced_name(source: str) -> str:
    """Dynamo's `L['self']._modules['layers']._modules['0']` gives `layers.0`, whatever the root is called."""
    parts = _TRACED_PART.findall(_TRACED_ROOT.split(source, maxsplit=1)[-1])
    return plain_name(".".join(key or attribute for key, attribute in parts))


def shared_start(names: list[list[str]]) -> list[str]:
    """The parts that all of the names begin with."""
    return [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*names, strict=False))]
