import collections
import gc
import sys

import jax
import pytest
from hypothesis import HealthCheck, Phase, settings

from .support import FULL

# Each example compiles, so there are few, each with many elements; they are the same in every run.
settings.register_profile(
    "jqops",
    max_examples=20 if FULL else 2,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("jqops")
gc.set_threshold(50_000)  # tracing makes many short-lived objects


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Deals each file's `halved` tests, case by case, between odd and even Python versions. CI has one of each."""
    seen = collections.Counter()
    for item in items:
        if item.get_closest_marker("halved") and not FULL:
            # The parity of the bit count, unlike that of the index, mixes the values of every parameter.
            if (seen[item.path].bit_count() + sys.version_info.minor) % 2:
                item.add_marker(pytest.mark.skip("runs on the next Python version: or set JQOPS_FULL=1"))
            seen[item.path] += 1


@pytest.fixture
def quick_compiles():
    """Skips LLVM's optimizations, for tests of wiring whose tiny programs take longer to compile than to run."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", not FULL)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
