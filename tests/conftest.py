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


@pytest.fixture
def quick_compiles():
    """Skips LLVM's optimizations, for tests of wiring whose tiny programs take longer to compile than to run."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", not FULL)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
