"""The two tiers. The quick one takes a case of each test; JQOPS_FULL=1 runs them all, and needs every oracle."""

import gc
import importlib
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

from jqops._ops.lookup import _tabulate
from tests.support import FULL

ORACLES = ("tflite_micro.python.tflite_micro.runtime", "ai_edge_litert.interpreter", "ethosu.vela.api", "onnxruntime")

# Each example compiles, so there are few, each with many elements; they are the same in every run.
settings.register_profile(
    "jqops",
    max_examples=12 if FULL else 3,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("jqops")
gc.set_threshold(50_000)  # tracing makes many short-lived objects


def pytest_configure(config):
    # The time goes to compiling. Many programs recur, in other workers and in the next run.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_disable_most_optimizations", not FULL)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # a fifth of the time that lowering takes
    for oracle in ORACLES if FULL else ():
        try:
            importlib.import_module(oracle)
        except ImportError as error:
            raise pytest.UsageError(f"JQOPS_FULL=1 needs every oracle, and {oracle} is missing: {error}") from error


def pytest_collection_modifyitems(config, items):
    """Unless tests were chosen by path or with -k, the quick tier keeps the first case of each."""
    if FULL or config.option.keyword or config.args_source is config.ArgsSource.ARGS:
        return
    first = {}
    for item in items:
        if not any(mark.args == (True,) for mark in item.iter_markers("skipif")):
            first.setdefault(item.nodeid.partition("[")[0], item)
    kept = set(first.values())
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def _compiling(quickly):
    before = jax.config.read("jax_disable_most_optimizations")

    def switch(to):
        jax.config.update("jax_disable_most_optimizations", to)
        # JAX would reuse a program from the other setting, which fuses other floats and so rounds a table otherwise.
        if quickly != before:
            _tabulate.clear_cache()

    switch(quickly)
    yield
    switch(before)


@pytest.fixture
def quick_compiles():
    """Skips LLVM's optimizations in the full tier too, for tests of wiring whose programs are tiny."""
    yield from _compiling(quickly=True)


@pytest.fixture
def optimized_compiles():
    """Keeps them in the quick tier too, for tests of what they do to floats."""
    yield from _compiling(quickly=False)
