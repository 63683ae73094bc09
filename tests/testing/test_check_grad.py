"""`check_grad` passes right gradients and fails wrong ones, with no options given."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqops as jq
from jqops.testing import check_grad

pytestmark = [pytest.mark.filterwarnings("error:check_grad"), pytest.mark.usefixtures("optimized_compiles")]

K = np.arange(10)
CLAMPED = np.minimum(K[:, None] + K, 9)  # [j, k]


def uniform(shape=(10, 10), low=-10, high=10, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)


def gathered(a):
    return jnp.trace(a) - jnp.einsum("jk,ik->ij", a[CLAMPED, K[:, None]], a)


# name: the function, then the shape and range of its arguments where they are not 10×10 in (−10, 10)
FUNCTIONS = {
    "identity": (lambda a: a,),
    "sum": (lambda a, b: a + b,),
    "plus_transpose": (lambda a: a + a.T,),
    "floor": (lambda a: jnp.floor(a),),
    "ceil": (lambda a: jnp.ceil(a),),
    "trunc": (lambda a: jnp.trunc(a),),
    "round": (lambda a: jnp.round(a),),
    "exp": (lambda a: a + jnp.exp(a.T),),
    "log": (lambda a: jnp.log(0.1 + jnp.abs(a + jnp.exp(a.T))),),
    "sigmoid": (lambda a: jax.nn.sigmoid(a * a * a.T),),
    "tanh": (lambda a: jnp.tanh(a * a * a.T),),
    "sqrt": (lambda a: jnp.sqrt(a * a * a.T), (10, 10), 0.1, 10),
    "power": (lambda a: jnp.abs(a) ** a.T, (10, 10), -4, 4),
    "times_transpose": (lambda a: a * a.T,),
    "contraction": (lambda a: (a * a.T).sum(1),),
    "contraction_plus_5": (lambda a: (a * a.T + 5).sum(1),),
    "max_product": (lambda a: (a[:, :, None] * a[None] + 5).max(1),),
    "two_arguments": (lambda a, b: a * (b.T + a.T),),
    "gathered": (gathered,),
    "product_of_sums": (lambda a: (a + a.T).prod(1),),
    "reversed": (lambda x: (x + x[::-1]) * (x * x[::-1]), (10,)),
}
FLAT = ("floor", "ceil", "trunc", "round")


def case(name, seed=0):
    function, *domain = FUNCTIONS[name]
    return function, [uniform(*domain, seed=2 * seed + n) for n in range(function.__code__.co_argcount)]


def planted(function, index, change=lambda g: 1.3 * g):
    """`function`, with one element of its first argument's gradient changed."""

    @jax.custom_vjp
    def tap(x):
        return x

    tap.defvjp(lambda x: (x, None), lambda _, g: (g.at[index].set(change(g[index])),))
    return lambda x, *rest: function(tap(x), *rest)


def fails_at(index, function, *args, **options):
    with pytest.raises(AssertionError, match=re.escape(f"argument 0, index {index}:")) as failure:
        check_grad(function, *args, **options)
    return str(failure.value)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_right_gradients_pass(name):
    function, args = case(name)
    check_grad(function, *args)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in FLAT])
def test_one_element_30_percent_off_fails(name):
    function, args = case(name)
    gradient = np.abs(jax.jit(jax.grad(lambda *args: function(*args).sum()))(*args))
    # The smallest element that is not lost in the saturation of a sigmoid.
    index = np.unravel_index(np.argmin(np.where(gradient > 1e-2, gradient, np.inf)), gradient.shape)
    index = tuple(map(int, index))
    assert "wrong at 1 of" in fails_at(index, planted(function, index), *args)


@pytest.mark.parametrize("name", FLAT)
def test_rounding_has_zero_gradient(name):
    function, args = case(name)
    check_grad(function, *args, expected=0.0)

    def leaking(a):
        return function(a).at[2, 7].add(0.3 * (a - jax.lax.stop_gradient(a))[2, 7])

    fails_at((2, 7), leaking, *args)


def test_straight_through_rounding_has_gradient_one_and_needs_a_reference():
    def rounded(a):
        return jq.fake_quantize(a, jq.QParams(1.0))

    a = uniform()
    check_grad(rounded, a, expected=np.ones((10, 10)))
    check_grad(rounded, a, reference=lambda a: a)
    with pytest.raises(AssertionError, match=r"(?s)gives 1, finite differences give 0.*pass reference="):
        check_grad(rounded, a)
    fails_at((4, 4), planted(rounded, (4, 4)), a, reference=lambda a: a)
    fails_at((4, 4), planted(rounded, (4, 4)), a, expected=1.0)


HARD = {
    "stairs in the tail of gelu": lambda a: jax.nn.gelu(a),
    "naive softplus": lambda a: jnp.log(1 + jnp.exp(2 * a)),
    "confident cross entropy": lambda a: -jax.nn.log_softmax(3 * a)[:, 0],
    "cancellation": lambda a: jax.nn.standardize(a + 30),
    "fast oscillation": lambda a: jnp.sin(30 * a),
    "large arguments": lambda a: jnp.sin(1000 * a),
    "many kinks": lambda a: jnp.mean(jax.nn.relu(jax.nn.relu(a @ a.T / 30) @ a / 10) ** 2),
    "grouped outputs with ties": lambda a: jnp.maximum(a[:, :, None], a[None]),
}


@pytest.mark.parametrize("name", HARD)
def test_no_false_alarm(name):
    check_grad(HARD[name], uniform(seed=5))


def test_points_on_and_beside_kinks_and_jumps():
    x = np.float32([0, 1e-7, -1e-7, 1e-3, 1, 1 - 1e-7, 2.5, 6, -3, 100])
    check_grad(lambda x: (jnp.abs(x), jax.nn.relu6(x), jnp.floor(x), jnp.floor(x) * x, jnp.clip(x, -3, 1), x.max()), x)
    fails_at((0,), planted(jnp.abs, (0,), lambda g: 1.3 * g), x)
    fails_at((3,), planted(jax.nn.relu, (3,), lambda g: 0.7 * g), x)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (jnp.exp, [-10, 10, 30]),
        (jnp.log, [1e-6, 1, 1e6]),
        (lambda x: 1e-9 * jnp.sin(x), [1, 2, 3]),
        (lambda x: jnp.dot(x, x), [0.05, 30, -40]),
        (lambda x: jnp.exp(x).sum(), [-10, 0, 10]),
        (jax.jit(lambda x: 0.5 * jnp.exp(x).mean() - jnp.sum(x[1:]) + 1e6), [-10, 0, 10]),
        (lambda x: jnp.outer(jnp.exp(x), jnp.arange(1.0, 200)), [-10, 0, 10]),
    ],
)
def test_a_small_element_among_large_ones(function, x):
    check_grad(function, np.float32(x))
    fails_at((0,), planted(function, (0,)), np.float32(x))


def test_the_message_gives_the_path_and_both_values():
    def function(n, tree):
        return {"y": planted(lambda w: n * w**2, (1,))(tree["w"]) + tree["b"][0], "label": 3}

    with pytest.raises(AssertionError) as failure:
        check_grad(function, 2, {"w": np.float32([1, 5]), "b": [0.5], "name": "layer", "step": np.int32(4)})
    message = str(failure.value)
    assert "argument 1['w'], index (1,): reverse mode gives 26," in message
    assert float(re.search(r"differences give (\S+)", message)[1]) == pytest.approx(20, rel=1e-3)
    assert "output['y'], index (1,)" in message


@pytest.mark.parametrize("options", [{}, {"expected": 1.0}, {"reference": lambda x: x}])
def test_nan_gradients_fail(options):
    with pytest.raises(AssertionError, match=r"not finite.*index \(1,\).*nan"):
        check_grad(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0), np.float32([1, -1]), **options)


def test_a_rule_that_is_not_linear_in_the_cotangent_fails():
    fails_at((1,), planted(jnp.sin, (1,), jnp.abs), np.float32([1, 0.5]))


def test_argnums_and_tolerances():
    function, x = planted(jnp.multiply, (0,), lambda g: 1.05 * g), np.float32([1, 2])
    fails_at((0,), function, x, x)
    check_grad(function, x, x, argnums=-1)
    check_grad(function, x, x, rtol=0.1)
    check_grad(function, x, x, atol=0.1)
    check_grad(jnp.multiply, x, 3 * x, argnums=(1, 0), expected=(x, 3 * x))
    check_grad(jnp.square, x, expected=[2, 4])


def test_functions_that_cannot_be_jitted_or_vmapped():
    def branching(x):
        return x[x > 0] ** 2 if float(x[0] > 0) else x

    @jax.custom_vjp
    def on_host(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    on_host.defvjp(lambda x: (on_host(x), x), lambda x, g: (g * np.cos(np.asarray(x)),))
    for function in (branching, on_host):
        check_grad(function, np.float32([1, -2, 3]))
        fails_at((2,), planted(function, (2,)), np.float32([1, -2, 3]))
    check_grad(jnp.sin, np.float32([1, 2]), reference=lambda x: np.sin(np.asarray(x)))


def test_qarray_arguments_and_outputs():
    a, b = jq.QArray([3, -20, 7], jq.QParams(0.1)), jq.QArray([5, 6, -7], jq.QParams(0.2, 3))

    def product(a, b):
        return jq.multiply(a, b, out=jq.QParams(0.05))

    check_grad(product, a, b, reference=jnp.multiply)
    check_grad(product, a, b, argnums=0, expected=jq.dequantize(b))
    fails_at((2,), product, a, b, argnums=0, reference=lambda a, b: a * b * np.float32([1, 1, 1.3]))
    check_grad(lambda x, q: x * jq.dequantize(q), np.float32([1, 2, 3]), a)
    with pytest.raises(TypeError, match="reference="):
        check_grad(product, a, b)


def test_scales_are_checked_only_when_named():
    x, qparams = np.float32([0.26, 1.0]), jq.QParams(0.1)
    check_grad(jq.quantize, x, qparams, reference=lambda x, _: x)
    check_grad(jq.quantize, x, qparams, argnums=1, expected=0.4)
    check_grad(lambda qparams: jq.dequantize(jq.QArray([3, 4], qparams)), qparams, argnums=0)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
def test_other_precisions(dtype):
    x = np.array([0.5, -1.5, 3.0], dtype)
    for x64 in (False, True)[: 1 + (dtype == np.float64)]:
        with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
            check_grad(jnp.square, x)
            fails_at((1,), planted(jnp.square, (1,)), x)


def test_empty_arrays_and_scalars():
    check_grad(lambda x, y: x.sum() + y**2, np.zeros((0, 3), np.float32), 2.0)
    with pytest.raises(AssertionError, match=r"argument 0: reverse mode gives 5\.2"):
        check_grad(planted(jnp.square, ()), 2.0)


def test_a_check_that_can_see_nothing_warns():
    with pytest.warns(UserWarning, match="hide every element"):
        check_grad(lambda x: 1e9 + x, np.float32([1, 2]))


def test_the_same_seed_gives_the_same_report():
    function, x = planted(lambda x: jnp.outer(x, x), (3,)), uniform((12,))
    assert fails_at((3,), function, x, seed=4) == fails_at((3,), function, x, seed=4)


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (jnp.sin, {"argnums": 1}, ValueError, "argnums=1"),
        (jnp.sin, {"expected": np.ones(3)}, ValueError, r"shapes \[\(3,\)\]"),
        (jnp.sin, {"expected": 1.0, "reference": jnp.sin}, ValueError, "both"),
        (jnp.sin, {"reference": jnp.sum}, ValueError, "must match"),
        (jnp.sin, {"rtol": float("nan")}, ValueError, "rtol=nan"),
        (jnp.argmax, {}, TypeError, "no float array"),
        (lambda x: x + jnp.inf, {}, AssertionError, r"output, index \(0,\) is inf"),
    ],
)
def test_bad_input(function, options, error, message):
    with pytest.raises(error, match=message):
        check_grad(function, np.float32([1, 2]), **options)
