"""`apply_if_finite` skips exactly the steps with a non-finite gradient."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lessons as jl
from tests.support import apply_step, run_steps
from tests.transforms.recipes import generate_run

pytestmark = [pytest.mark.contract, pytest.mark.usefixtures("quick_compiles")]


@pytest.mark.parametrize("nonfinite", [np.nan, -np.inf])
@pytest.mark.parametrize(
    "inner",
    [
        jl.nadam(0.1, momentum_decay=0.004, state_dtype="bfloat16"),
        jl.chain(optax.adam(0.1), jl.weight_ema(0.5)),
        jl.chain(optax.scale(-1.0), jl.clip_by_global_norm(1.0)),
        jl.MultiSteps(jl.lion(0.1), 2, should_skip_update_fn=optax.skip_not_finite),
        jl.packed(jl.rmsprop(0.1, momentum=0.9)),
    ],
)
def test_a_skipped_step_changes_nothing(inner, nonfinite, standard_promotion):
    (start, gradients), tx = generate_run("bfloat16"), jl.apply_if_finite(inner, 1)
    params, state = run_steps(tx, start, gradients)
    corrupted = start | {"bias": start["bias"].at[1].set(nonfinite)}
    end, skipped = jax.jit(apply_step)(tx, params, state, corrupted)
    chex.assert_trees_all_equal((end, skipped.inner_state), (params, state.inner_state))
    assert (skipped.last_finite, skipped.total_notfinite) == (False, 1)


def test_a_huge_finite_gradient_is_not_skipped():
    tx = jl.apply_if_finite(jl.sgd(2.0**-127), 5)
    assert tx.update(jnp.full(2, 3e38), tx.init(jnp.ones(2)))[1].last_finite
