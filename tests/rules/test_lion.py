"""Lion: non-finite gradients."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from tests.support import collect_updates

pytestmark = pytest.mark.contract


def test_an_infinite_gradient_propagates_when_b1_exceeds_b2():
    assert np.isnan(collect_updates(jl.lion(0.1, b1=0.95, b2=0.9), jnp.array([np.inf]))).all()
