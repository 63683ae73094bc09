import numpy as np
import pytest

import jqops as jq
from jqops.testing import assert_codes_equal


def qarray(codes, dtype=np.int8):
    return jq.QArray(codes, jq.QParams(0.5, dtype=dtype))


def test_it_says_how_many_differ_by_how_much_and_where():
    actual = qarray([[127, 0], [5, 6]])
    assert_codes_equal(actual, qarray([[127, 0], [5, 6]]))
    assert_codes_equal(actual, [[127, 0], [5, 6]])
    with pytest.raises(AssertionError) as failure:
        assert_codes_equal(actual, qarray([[-128, 0], [4, 6]]))
    assert str(failure.value).splitlines() == [
        "2 of 4 codes differ (50%), by at most 255. The largest differences:",
        "  index (0, 0): got 127, expected -128",
        "  index (1, 0): got 5, expected 4",
    ]


def test_int32_codes_lose_no_bit():
    with pytest.raises(AssertionError, match=r"2 of 2 .* at most 4294967295"):
        assert_codes_equal(qarray([2**31 - 1, 2**30], np.int32), qarray([-(2**31), 2**30 + 1], np.int32))


def test_pytrees_name_the_leaf():
    with pytest.raises(AssertionError, match=r"^\['b'\]: 1 of 1 codes"):
        assert_codes_equal({"a": qarray([1]), "b": qarray(2)}, {"a": np.int8([1]), "b": qarray(3)})


def test_shapes_do_not_broadcast():
    with pytest.raises(AssertionError, match="shapes"):
        assert_codes_equal(qarray([1, 1]), qarray([1]))


def test_floats_are_refused():
    with pytest.raises(TypeError, match="float32"):
        assert_codes_equal(qarray([1]), np.float32([1]))
