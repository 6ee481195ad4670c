"""RAdam: the accuracy of its rectification in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lessons as jl
from tests.support import collect_updates

pytestmark = pytest.mark.contract


def test_radam_in_float32_follows_optax_in_float64():
    actual = collect_updates(jl.radam(1.0), jnp.ones(200))
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        np.testing.assert_allclose(
            actual, collect_updates(optax.radam(1.0), jnp.ones(200)), rtol=1e-5
        )
