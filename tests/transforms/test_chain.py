"""`chain` computes in float32, rounds once, and passes clip factors to the next transform."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lessons as jl
from tests.support import (
    DISTINCT_RULES,
    apply_step,
    flatten_to_float64,
    generate_tree,
    half_dtypes,
    run_steps,
)
from tests.transforms.recipes import assert_close, measure_displacement, run_unit_gradients

pytestmark = [pytest.mark.contract, pytest.mark.usefixtures("quick_compiles")]


def test_a_chain_of_optax_transforms_can_be_an_argument_of_jit():
    tx = jl.chain(jl.sgd(0.5), optax.scale(0.5))
    assert jax.jit(apply_step)(tx, 1.0, tx.init(1.0), 2.0)[0] == 0.5


@pytest.mark.usefixtures("standard_promotion")
@half_dtypes
@pytest.mark.parametrize(
    "transforms",
    [
        (jl.adam(2e-4), optax.scale(0.5)),
        (jl.scale_by_adam(), optax.scale(-1e-4)),
        (jl.adam(1e-4 / 0.75), optax.scale(0.75)),
        (optax.sgd(1e-4),),
        (jl.chain(jl.chain(optax.sgd(4e-4)), optax.scale(0.5)), optax.scale(0.5)),
        (jl.presets.torch.Adam(2e-4), optax.scale(0.5)),
        (jl.MultiSteps(jl.adam(4e-4), 2), optax.scale(0.5)),
    ],
)
def test_a_transform_after_the_optimizer_keeps_small_steps(transforms, dtype):
    assert measure_displacement(jl.chain(*transforms), dtype) == pytest.approx(0.04, rel=0.02)


@pytest.mark.usefixtures("standard_promotion")
@half_dtypes
@pytest.mark.parametrize(
    "transforms",
    [
        (jl.adam(4e-4), optax.contrib.reduce_on_plateau(0.5, patience=100)),
        (jl.adam(1e-3), optax.partition({0: optax.scale(0.1)}, lambda params: 0)),
        (jl.adam(1e-4), optax.ema(0.9)),
        (optax.contrib.schedule_free(jl.sgd(2e-4), 2e-4),),
        (optax.novograd(1e-3),),
        (optax.inject_hyperparams(jl.adam)(1e-4),),
    ],
    ids=["plateau", "per layer", "ema", "schedule_free", "novograd", "inject"],
)
def test_half_precision_chains_follow_their_float32_run(transforms, dtype):
    expected = measure_displacement(optax.chain(*transforms), "float32")
    assert measure_displacement(jl.chain(*transforms), dtype) == pytest.approx(expected, rel=0.02)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    "tx",
    [
        jl.chain(jl.sgd(1e-4), stochastic_rounding=False),
        jl.chain(jl.sgd(1e-4, stochastic_rounding=False)),
        jl.MultiSteps(jl.chain(optax.sgd(1e-4), stochastic_rounding=False), 2),
    ],
)
def test_stochastic_rounding_can_be_disabled(tx):
    assert measure_displacement(tx, "bfloat16") == 0


@pytest.mark.usefixtures("standard_promotion")
def test_a_transform_receives_the_unrounded_update():
    snapshot = optax.snapshot("norm", optax.tree.norm)
    _, state = run_unit_gradients(jl.chain(jl.adam(2e-5), snapshot), "bfloat16", steps=2)
    assert optax.tree.get(state, "norm") == pytest.approx(2e-5 * 4096**0.5, rel=1e-4)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    "tx",
    [
        *(rule(1e-6) for rule in DISTINCT_RULES.values()),
        jl.chain(jl.clip_by_global_norm(1e-6), optax.sgd(1.0)),
        jl.MultiSteps(optax.adam(1e-6), 1),
        jl.presets.keras.SGD(1.0, global_clipnorm=1e-6),
    ],
)
def test_float32_params_get_float32_updates_from_float16_gradients(tx):
    params, half_gradients = jnp.ones(64), jnp.linspace(0.5, 2, 64).astype("float16")
    actual, expected = (
        tx.update(g, tx.init(params), params)[0]
        for g in (half_gradients, flatten_to_float64(half_gradients))
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5, strict=True)


# Each is a function of the library. None is scale invariant, so a clip factor that is dropped or
# applied twice changes the result.
AFTER_CLIPPING = {
    "packed": lambda library: (jl.packed if library is jl else optax.chain)(library.sgd(0.1, 0.9)),
    "MultiSteps": lambda library: library.MultiSteps(library.sgd(0.1, 0.9), 2),
    "apply_if_finite": lambda library: library.apply_if_finite(library.sgd(0.1, 0.9), 2),
    "chain": lambda library: library.chain(library.trace(0.9), library.sgd(0.1)),
    "chain of optax": lambda library: library.chain(optax.scale(0.5), optax.sgd(0.1)),
    "torch preset": lambda library: (
        jl.presets.torch.SGD(0.1, momentum=0.9, weight_decay=0.1)
        if library is jl
        else optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, 0.9))
    ),
    "tighter clip": lambda library: library.clip_by_global_norm(1.0),
    "looser clip": lambda library: library.clip_by_global_norm(2.5),
    "clip in a chain": lambda library: library.chain(
        library.clip_by_global_norm(1.0), library.sgd(0.1)
    ),
}


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("name", AFTER_CLIPPING)
def test_a_deferred_clip_factor_reaches_a_nested_transform(name):
    start, gradients = generate_tree(0), generate_tree(1, steps=6)
    # The norms alternate between about 4 and about 0.4, so every other step is clipped.
    gradients = jax.tree.map(lambda x: x.at[1::2].multiply(0.1), gradients)
    chains = (x.chain(x.clip_by_global_norm(2.0), AFTER_CLIPPING[name](x)) for x in (jl, optax))
    actual, expected = (run_steps(tx, start, gradients)[0] for tx in chains)
    assert_close(actual, expected)
