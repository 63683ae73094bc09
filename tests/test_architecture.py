"""The rules of docs/architecture.md that the import contracts in pyproject.toml cannot state."""

import ast
import importlib.metadata
from pathlib import Path

import pytest

import jqops
from jqops._targets import TARGETS

PACKAGE = Path(jqops.__file__).parent


def nodes_outside(*folders):
    for path in sorted(PACKAGE.rglob("*.py")):
        if not any(path.is_relative_to(PACKAGE / folder) for folder in folders):
            yield from ((path.relative_to(PACKAGE), node) for node in ast.walk(ast.parse(path.read_bytes())))


def test_only_the_targets_ask_a_targets_name():
    def is_a_name(node):
        return (isinstance(node, ast.Constant) and node.value in TARGETS) or ast.unparse(node).endswith("target.name")

    comparisons = [(path, node) for path, node in nodes_outside("_targets") if isinstance(node, ast.Compare)]
    asking = [
        f"{path}:{node.lineno}"
        for path, node in comparisons
        for side in (node.left, *node.comparators)
        if any(map(is_a_name, (side, *getattr(side, "elts", ()))))
    ]
    assert comparisons and not asking


def test_only_the_back_ends_ask_the_platform():
    questions = {"default_backend", "device_count", "devices", "platform_dependent", "is_one_cpu"}
    outside = nodes_outside("_backends", "_util")
    assert not [f"{path}:{node.lineno}" for path, node in outside if getattr(node, "attr", None) in questions]


def test_the_version_is_the_installed_one():
    try:
        assert jqops.__version__ == importlib.metadata.version("jqops")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("jqops is not installed")
