"""Rules that choose widths by layer path."""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
import itertools
from collections.abc import Collection, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Rule:
    """How conversion treats the layers that `path` selects. For each option, the last rule wins.

    Args:
        path: a shell pattern such as "blocks/*/mlp". It selects a layer with everything inside it. A last
            part may name an operator, as "blocks/*/add" does.
        weight_bits: the width of kernels and embedding tables, from 2 to 8. The default is 8.
        activation_bits: 8 or 16: the width of both the inputs and the results. The default is 8, but for what
            needs more by its kind, such as a divisor.
        per_channel: whether a kernel has a scale for each output channel, or one in all. The default is True, but
            for the target "acl".
        keep_float: run the layers' own float code. Such a model trains, but is no integer file.

    >>> from jqops import nn
    >>> rules = [nn.Rule("*", weight_bits=4), nn.Rule("head", weight_bits=8, activation_bits=16)]
    """

    path: str
    _: dataclasses.KW_ONLY
    weight_bits: int | None = None
    activation_bits: int | None = None
    per_channel: bool | None = None
    keep_float: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, str):
            raise TypeError(f"Rule: got path={self.path!r}. Expected a string such as 'blocks/0/conv'.")
        if self.weight_bits not in (None, *range(2, 9)):
            raise ValueError(f"Rule {self.path!r}: got weight_bits={self.weight_bits!r}. Expected 2 to 8.")
        if self.activation_bits not in (None, 8, 16):
            raise ValueError(f"Rule {self.path!r}: got activation_bits={self.activation_bits!r}. Expected 8 or 16.")
        if self.per_channel not in (None, True, False):
            raise ValueError(f"Rule {self.path!r}: got per_channel={self.per_channel!r}. Expected True or False.")

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in vars(self).items() if name != "path" and value is not None)
        return f"Rule({', '.join([repr(self.path), *options])})"


def _selects(rule: Rule, path: str) -> bool:
    return any(fnmatch.fnmatchcase(outer, rule.path) for outer in itertools.accumulate(path.split("/"), "{}/{}".format))


def chosen(rules: Sequence[Rule], paths: Collection[str], option: str, default: Any) -> Any:
    values = (getattr(rule, option) for rule in reversed(rules) if any(_selects(rule, path) for path in paths))
    return next((value for value in values if value is not None), default)


def check_used(rules: Sequence[Rule], layers: Collection[str], operators: Collection[str]) -> None:
    """A rule that selects nothing is a typing mistake."""
    for rule in rules:
        paths = sorted({*layers, *(() if rule.keep_float else operators)})
        if not any(_selects(rule, path) for path in paths):
            nearest = difflib.get_close_matches(rule.path, [path for path in paths if path], 5, 0)
            raise ValueError(f"quantize_model: the rule for {rule.path!r} selects no layer. The nearest are {nearest}.")
