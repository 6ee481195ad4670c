"""Schedule-free SGD and AdamW: against their paper, and with half-precision weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from tests.support import (
    RULES,
    compute_relative_distance,
    flatten_to_float64,
    generate_normal,
    repeat_gradient,
    run_steps_jitted,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

SCHEDULE_FREE = ["schedule_free_sgd", "schedule_free_adamw"]


def decay_learning_rate(count):
    return 0.1 / (1 + count.astype(float) / 16)


def increase_b1(count):
    return 0.5 + count.astype(float) / 128


@pytest.mark.parametrize("name", SCHEDULE_FREE)
@pytest.mark.parametrize(
    "options", [{"b1": 0.9}, {"b1": 0}, {"b1": increase_b1}, {"b1": 0.9, "keep_average": True}]
)
def test_schedule_free_follows_its_paper(name, options):
    start, gradients = generate_normal(0, 5), generate_normal(1, 40, 5)
    x, y, z, v, peak, total = start, start, start, 0, 0, 0
    for t, g in enumerate(gradients, 1):
        learning_rate = decay_learning_rate(np.int64(t - 1)) * min(1, t / 10)
        b1 = increase_b1(np.int64(t - 1)) if options["b1"] is increase_b1 else options["b1"]
        v, peak = 0.999 * v + 0.001 * g**2, max(peak, learning_rate)
        direction = g / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) if "adam" in name else g
        z, total = z - learning_rate * (direction + 0.1 * y), total + peak**2
        x = x + peak**2 / total * (z - x)
        y = b1 * x + (1 - b1) * z
    tx = jl.OPTIMIZERS[name](decay_learning_rate, 10, weight_decay=0.1, **options)
    with jax.enable_x64():
        end, state = run_steps_jitted(tx, start, gradients)
        assert (
            compute_relative_distance((end, jl.eval_params(state, end)), (y, x), (start, start))
            < 1e-10
        )


@pytest.mark.contract
@pytest.mark.parametrize("name", SCHEDULE_FREE)
def test_the_averaging_weight_keeps_decaying_with_bfloat16_weights(name):
    _, state = repeat_gradient(RULES[name](0.01), *2 * [jnp.ones(2, "bfloat16")], 5000)
    assert float(state.max_lr**2 / state.weight_sum) == pytest.approx(1 / 5000, rel=1e-3)


@pytest.mark.contract
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("keep_average", [False, True])
@pytest.mark.parametrize("wrap", [lambda tx: tx, jl.chain], ids=["alone", "chain"])
def test_the_average_of_half_precision_weights_does_not_drift(dtype, keep_average, wrap):
    tx = wrap(jl.schedule_free_sgd(0.01, keep_average=keep_average))
    end, state = repeat_gradient(tx, jnp.ones(4096, dtype), jnp.full(4096, 2**-10, dtype), 2000)
    displacements = 1 - flatten_to_float64(jl.eval_params(state, end.astype("float32")))
    # z decreases linearly, and x is its mean.
    expected = 0.01 * 2**-10 * 2001 / 2
    np.testing.assert_allclose(
        displacements if keep_average else displacements.mean(), expected, rtol=0.03
    )
