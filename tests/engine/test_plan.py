"""`update` validates its arguments, skips leaves without a gradient, and groups equal leaves."""

import jax
import jax.numpy as jnp
import pytest

import jaxopt_lessons as jl

PARAMS = {"layer": {"bias": jnp.ones(2), "kernel": jnp.ones(3)}}


def create_params(kernel):
    return {"layer": {"bias": jnp.ones(2), "kernel": kernel}}


def test_leaves_of_one_shape_share_one_trace():
    traced = []

    class Counting(jl.Rule):
        def step(self, grad, slots, t):
            traced.append(grad.shape)
            return grad

    tx = jl.from_rule(Counting(0.1))
    params = [jax.ShapeDtypeStruct((size,), "bfloat16") for size in 50 * [2, 3]]
    jax.eval_shape(tx.update, params, tx.init(params), params)
    assert traced == [(2,), (3,)]


@pytest.mark.parametrize("wrap", [lambda update: update, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"updates": create_params(jnp.ones((3, 1)))},
            r"\['layer'\]\['kernel'\]: the gradient has shape \(3, 1\), the parameter .* \(3,\)",
        ),
        ({"updates": create_params(jnp.ones(4)), "params": None}, r"state.mu has shape \(3,\)"),
        ({"updates": {"layer": {"bias": jnp.ones(2)}}}, r"only `params` has .*'kernel'"),
        ({"params": {"layer": {"bias": jnp.ones(2)}}}, r"only `gradients` has .*'kernel'"),
        ({"state": jl.adam(0.1).init({"other": 1.0})}, r"only `state.mu` has \['other'\]"),
        (
            {"params": create_params([1.0])},
            r"at .*'kernel'.*, `gradients` has an array and `params`",
        ),
        (
            {"params": create_params(None)},
            r"at .*'kernel'.*, `gradients` has an array and `params`",
        ),
        ({"state": jl.adam(0.1).init(create_params(None))}, "has an array and `state.mu` has"),
        ({"state": jl.adagrad(0.1).init(PARAMS)}, r"`state` must be AdamState.*got AdaGradState"),
        ({"state": jl.yogi(0.1).init(PARAMS)}, r"`state` must be AdamState.*got YogiState"),
        ({"state": PARAMS, "updates": jl.adam(0.1).init(PARAMS)}, "swapped"),
        ({"params": create_params(jnp.ones(3, int))}, "is int32, but its gradient is float32"),
        ({"updates": create_params(jnp.ones(3, complex))}, "is real, but its gradient is complex"),
        ({"updates": create_params(jnp.ones(3, "bfloat16")), "params": None}, "needs `params`"),
    ],
)
def test_invalid_update_arguments_raise(wrap, change, message):
    tx = jl.adam(0.1)
    call = {"updates": PARAMS, "state": tx.init(PARAMS), "params": PARAMS} | change
    with pytest.raises((ValueError, TypeError), match=message):
        wrap(tx.update)(**call)


@pytest.mark.parametrize(
    ("tx", "params", "message"),
    [
        (jl.adamw(0.1), None, "Weight decay needs `params`"),
        (jl.adamw(0.1, mask={"typo": True}), PARAMS, "mask does not fit `params`"),
        (jl.sgd(lambda count: jnp.ones(3)), PARAMS, "schedule for SGD: learning_rate must be a sc"),
    ],
)
def test_an_option_that_does_not_match_the_arguments_raises(tx, params, message):
    with pytest.raises(ValueError, match=message):
        tx.update(PARAMS, tx.init(PARAMS), params)


@pytest.mark.contract
@pytest.mark.parametrize("tx", [jl.sgd(0.1), jl.adamw(0.1), jl.packed(jl.adam(0.1))])
def test_leaves_without_a_gradient_get_none(tx):
    weights = {"w": jnp.ones(2), "b": jnp.ones(2)}
    others = {"dropout": 0.5, "training": True, "activation": jnp.tanh, "key": jax.random.key(0)}
    grads = weights | dict.fromkeys(others)
    updates, _ = tx.update(grads, tx.init(grads), weights | others)
    assert jax.tree.structure(updates) == jax.tree.structure(grads)
