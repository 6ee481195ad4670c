"""LAMB: its second moment and its trust ratio."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from tests.support import compute_first_update, flatten_to_float64, run_steps

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.contract
def test_the_second_moment_decays_with_bfloat16_weights():
    gradients = jnp.zeros((5001, 2), "bfloat16").at[0].set(1)
    _, state = run_steps(jl.lamb(1e-3), jnp.ones(2, "bfloat16"), gradients)
    np.testing.assert_allclose(state.nu, 0.001 * 0.999**5000, rtol=1e-3)


@pytest.mark.parametrize(("ratio_mask", "bias_step"), [(None, 0.1), (True, 0.5)])
def test_lamb_gives_no_trust_ratio_to_leaves_that_do_not_decay(ratio_mask, bias_step):
    params, mask = {"bias": 5.0, "kernel": 5.0}, {"bias": False, "kernel": True}
    tx = jl.lamb(0.1, weight_decay=0.1, mask=mask, trust_ratio_mask=ratio_mask)
    np.testing.assert_allclose(
        flatten_to_float64(compute_first_update(tx, params, params)), [-bias_step, -0.5], 1e-5
    )
