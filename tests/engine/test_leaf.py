"""The update of one leaf."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from tests.support import collect_updates

pytestmark = pytest.mark.contract


@pytest.mark.parametrize("declared", [{}, {"mu": jl.Slot()}, {"nu": jl.Slot(squared=True)}])
def test_a_nonfinite_gradient_propagates_through_any_rule(declared):
    class Sign(jl.Rule):
        def slots(self):
            return declared

        def step(self, grad, slots, t):
            for name in declared:
                setattr(slots, name, jnp.abs(grad))
            return self.learning_rate * jnp.where(grad > 0, 1.0, -1.0)

    update = collect_updates(jl.from_rule(Sign(0.5)), jnp.array([[np.inf, -np.inf, np.nan, 3.0]]))[
        0
    ]
    np.testing.assert_array_equal(update, [np.nan, np.nan, np.nan, -0.5])
