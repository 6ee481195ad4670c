"""The per-layer norms of Adafactor, LAMB and LARS: `layer_axis`, and overflow."""

import chex
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import (
    RULES,
    compute_first_update,
    flatten_to_float64,
    generate_normal,
    run_steps_jitted,
)

pytestmark = [pytest.mark.contract, pytest.mark.usefixtures("quick_compiles")]

LAYERWISE_RULES = ["adafactor", "lamb", "lars"]


@pytest.mark.parametrize("name", LAYERWISE_RULES)
@pytest.mark.parametrize(
    ("layer_axis", "axis", "row_count"),
    [({"blocks.*": 0}, 0, 3), (lambda name, leaf: -1 if leaf.ndim > 2 else None, 2, 64)],
)
def test_stacked_layers_step_as_separate_leaves(name, layer_axis, axis, row_count):
    options = {"weight_decay": 0.1} | ({"min_dim_size_to_factor": 2} if name == "adafactor" else {})
    layers = [
        jnp.asarray(size * generate_normal(size, row_count, row_count + 1), "float32")
        for size in (1, 10)
    ]
    layer_gradients = [
        jnp.asarray(size * generate_normal(size, 5, row_count, row_count + 1), "float32")
        for size in (30, 2)
    ]
    rule, learning_rate = RULES[name], 10.0 if name == "lars" else 0.05
    separate, _ = run_steps_jitted(rule(learning_rate, **options), layers, layer_gradients)
    params = {"blocks": {"w": jnp.stack(layers, axis)}, "head": layers[0]}
    gradients = {"blocks": {"w": jnp.stack(layer_gradients, axis + 1)}, "head": layer_gradients[0]}
    end, _ = run_steps_jitted(
        rule(learning_rate, layer_axis=layer_axis, **options), params, gradients
    )
    expected = {"blocks": {"w": jnp.stack(separate, axis)}, "head": separate[0]}
    chex.assert_trees_all_close(end, expected, atol=2e-5)


@pytest.mark.parametrize("name", ["adafactor", "lamb"])
@pytest.mark.parametrize("shape", [(2, 3), (128, 128)])
def test_huge_weights_and_gradients_keep_the_relative_step_size(name, shape):
    params = np.sign(generate_normal(0, *shape)).astype("float32")
    update = compute_first_update(RULES[name](0.01), params * 2.0**120, params * 2.0**100)
    np.testing.assert_allclose(
        flatten_to_float64(update) / 2.0**120, -0.01 * flatten_to_float64(params), rtol=1e-4
    )
