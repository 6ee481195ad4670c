"""Adafactor: its second moment and its weight decay."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from tests.support import collect_updates, compute_first_update

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.contract
def test_the_second_moment_tracks_a_drop_in_bfloat16_gradients():
    sizes = np.where(np.arange(15_000) < 5000, 1, 0.125)
    v = 0
    for t, size in enumerate(sizes, 1):
        v += t**-0.8 * (size**2 - v)
    tx = jl.adafactor(1.0, multiply_by_parameter_scale=False, stochastic_rounding=False)
    update = float(collect_updates(tx, jnp.asarray(sizes, "bfloat16"))[-1])
    assert update == pytest.approx(-0.125 / v**0.5, rel=2**-8)
    assert update < -0.8


def test_decay_offset_delays_the_moving_average():
    updates = collect_updates(jl.adafactor(1.0, decay_offset=10), jnp.linspace(20, 1, 12))
    np.testing.assert_allclose(updates[:11], -1e-3, rtol=1e-6)  # β is 0 until the offset is past
    assert -1e-3 < updates[11] < 0


def test_only_weight_decay_is_scaled_by_the_learning_rate():
    ends = [
        compute_first_update(jl.adafactor(0.5, **{key: 0.25}), 1.0, 0.0)
        for key in ("weight_decay_rate", "weight_decay")
    ]
    assert ends == [-0.25, -0.125]
