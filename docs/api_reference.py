"""The API reference, from the docstrings of every public name."""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
import re
import textwrap

import jqops

HEADER = """# API reference

<!-- Generated from the docstrings by `python -m docs.generate`. -->

The examples run as doctests. Every operator takes QArrays and computes in integers; given plain arrays and no
`out`, it returns its float meaning. [The support matrix](support.md) lists their types and targets.

A class shown without a signature has a private constructor: its instances come from the library's functions.
"""
# Their constructors take private parts, or would stop them from gaining fields.
MADE_BY_THE_LIBRARY = {
    "Comparison",
    "Footprint",
    "LayerMemory",
    "NpuFootprint",
    "NpuLayer",
    "Graph",
    "Module",
    "Packed",
    "Placement",
    "QuantizedModel",
    "Report",
    "Target",
}


def public_modules():
    names = [module.name for module in pkgutil.iter_modules(jqops.__path__) if not module.name.startswith("_")]
    return [jqops, *(importlib.import_module(f"jqops.{name}") for name in names)]


def public_names(module):
    """The module's exports, less its subpackages."""
    return {name: value for name in module.__all__ if not inspect.ismodule(value := getattr(module, name))}


def docstring(value):
    """What was written for `value` itself: neither inherited, nor made up by `dataclass`."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if dataclasses.is_dataclass(value) and text.startswith(f"{value.__name__}(") else text


def page():
    parts = [HEADER]
    for module in public_modules():
        prefix, names = module.__name__, public_names(module)
        links = " · ".join(f"[`{name}`](#{f'{prefix}{name}'.replace('.', '').lower()})" for name in names)
        parts += [f"## {prefix}\n", markdown(docstring(module)), links + "\n"]
        for name, value in names.items():
            parts += [f"### {prefix}.{name}\n", *_described(name, value)]
    return "\n".join(filter(None, parts))


def _described(name, value):
    if not callable(value):
        return [_fenced("text", textwrap.fill(f"{name} = {tuple(value)!r}", 100, break_on_hyphens=False))]
    if not inspect.isclass(value):
        return [_signature(name, value), markdown(docstring(value))]
    constructed = inspect.isfunction(value.__init__) and name not in MADE_BY_THE_LIBRARY
    parts = [_signature(name, value.__init__) if constructed else ""]
    parts.append(markdown(docstring(value)))
    members = {}
    for owner in reversed(value.__mro__):
        members |= vars(owner) if owner.__module__.startswith("jqops") else {}
    for member, definition in members.items():
        if member != "__call__" and member.startswith(("_", "tree_")):
            continue
        if isinstance(definition, property | functools.cached_property):
            parts += [f"#### {name}.{member}\n", markdown(docstring(definition))]
        elif inspect.isroutine(definition) and docstring(method := getattr(value, member)):
            title = member.replace("__", r"\_\_")
            parts += [f"#### {name}.{title}\n", _signature(member, method), markdown(docstring(method))]
    return parts


def _signature(name, function):
    """Without annotations, which name private aliases and print differently in each Python."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_default(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    text = f"{name}{inspect.Signature(parameters)}"
    return _fenced("text", textwrap.fill(text, 100, subsequent_indent="    ", break_on_hyphens=False))


class _Verbatim(str):
    __repr__ = str.__str__


def _default(value):
    if value is inspect.Parameter.empty or isinstance(value, str | int | float | tuple | None):
        return value
    return _Verbatim(getattr(value, "__name__", "..."))


def markdown(text):
    """A docstring's paragraphs, `Args:` lists and doctests as Markdown."""
    parts = []
    for block in filter(None, re.split(r"\n\s*\n", text)):
        title, _, body = block.partition("\n")
        if block.lstrip().startswith(">>>"):
            parts.append(_fenced("pycon", textwrap.dedent(block)))
        elif block.startswith("    "):
            parts.append(_fenced("text", textwrap.dedent(block)))
        elif re.fullmatch(r"(Args|Attributes|Raises|Returns):", title):
            items = (" ".join(item.split()) for item in re.split(r"\n(?=\S)", textwrap.dedent(body)))
            listed = (_escaped(re.sub(r"^([*\w]+): ", r"`\1`: ", item)) for item in items)
            parts.append(f"**{title}**\n\n" + "".join(f"- {item}\n" for item in listed))
        else:
            parts.append(_escaped(block) + "\n")
    return "\n".join(parts)


def _escaped(text):
    """Formulas keep their stars, brackets and bars; code spans and emphasis stay as they are."""
    return re.sub(r"(`[^`]*`|\*\w+\*)|([*<|]|\](?=\()|^[+>#])", lambda m: m[1] or f"\\{m[2]}", text, flags=re.M)


def _fenced(language, text):
    return f"```{language}\n{text}\n```\n"
