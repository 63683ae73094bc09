"""A seeded few of the random models. `python -m tests.convert.random_models 1000` runs many, and counts refusals."""

import pytest

from tests.support import slow

from . import random_models

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=slow if seed >= 3 else ()) for seed in range(8)])
def test_it_converts_trains_and_ships_or_is_refused_clearly(seed):
    outcome = random_models.check(random_models.random_case(seed))
    assert outcome.runs or outcome.verdict == "refused"
