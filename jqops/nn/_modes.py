"""The flags by which Flax models are put into training."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Mapping
from typing import Any

from flax import linen

_ON_IN_TRAINING = re.compile(r"(is_|in_)?train(ing)?(_mode)?")
_OFF_IN_TRAINING = re.compile(r"deterministic|use_running_average|(is_)?(eval(uation)?|test(ing)?|inference)(_mode)?")


def training_value(name: str, value: Any) -> Any:
    """What a flag of this name is in training; anything else stays as it is."""
    if isinstance(value, bool) and _ON_IN_TRAINING.fullmatch(name):
        return True
    return False if isinstance(value, bool) and _OFF_IN_TRAINING.fullmatch(name) else value


def call_flags(function: Any, call_kwargs: Mapping[str, Any]) -> dict[str, bool]:
    """The booleans that a call gets, whether given or by default."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    return {name: value for name, value in {**defaults, **call_kwargs}.items() if isinstance(value, bool)}


def is_mode_flag(name: str) -> bool:
    return training_value(name, True) == training_value(name, False)


def with_training_fields(value: Any) -> Any:
    """A Linen module, or one of its fields, with the flags in it and in its configuration set for training."""
    if type(value) in (list, tuple):
        parts = [*map(with_training_fields, value)]
        return value if all(new is old for new, old in zip(parts, value)) else type(value)(parts)
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    old = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init and f.name != "parent"}
    new = {name: training_value(name, with_training_fields(field)) for name, field in old.items()}
    if not (changes := {name: field for name, field in new.items() if field is not old[name]}):
        return value
    return value.clone(**changes) if isinstance(value, linen.Module) else dataclasses.replace(value, **changes)
