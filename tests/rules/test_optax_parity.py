"""Each optimizer and option follows its optax builtin."""

import inspect

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lessons as jl
from tests.support import (
    compute_relative_distance,
    flatten_to_float64,
    generate_tree,
    get_factory,
    run_steps,
)

KERNEL_ONLY = {"bias": False, "kernel": True}
DECAY = {"weight_decay": 0.1, "mask": KERNEL_ONLY}
FACTORY_OPTIONS = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9}),
    ("sgd", {"momentum": 0.5, "nesterov": True}),
    ("adagrad", {}),
    ("adagrad", {"initial_accumulator_value": 0.0, "eps": 1e-10}),
    ("rmsprop", {}),
    ("rmsprop", {"decay": 0.0, "eps_in_sqrt": False}),
    ("rmsprop", {"decay": 0.99, "initial_scale": 1.0, "bias_correction": True}),
    ("rmsprop", {"centered": True, "momentum": 0.9}),
    ("rmsprop", {"centered": True, "eps_in_sqrt": False, "momentum": 0.5, "nesterov": True}),
    ("rmsprop", {"centered": True, "bias_correction": True, "initial_scale": 0.1}),
    ("adadelta", {"rho": 0.95}),
    ("adadelta", {"rho": 0.0, "eps": 1e-3}),
    ("adadelta", {"rho": 0.9, "weight_decay": 0.1, "weight_decay_mask": KERNEL_ONLY}),
    ("adam", {}),
    ("adam", {"b1": 0.0, "b2": 0.3, "eps": 1e-4, "eps_root": 1e-9}),
    ("adam", {"nesterov": True}),
    ("adamw", {}),
    ("adamw", {"weight_decay": optax.linear_schedule(0.1, 0.0, 150), "mask": KERNEL_ONLY}),
    ("amsgrad", {}),
    ("amsgrad", {"bias_correction_mu": False, "bias_correction_nu": False, "eps_root": 1e-9}),
    ("adamax", {}),
    ("adamaxw", DECAY),
    ("nadam", {}),
    ("nadamw", DECAY),
    ("radam", {}),
    ("radam", {"b2": 0.95, "threshold": 7.0, "nesterov": True, "eps_root": 1e-9}),
    ("radam", {"b2": 0.0}),
    ("lion", {}),
    ("lion", {"b1": 0.9, "b2": 0.0, **DECAY}),
    ("adabelief", {}),
    ("adabelief", {"nesterov": True, "weight_decay": 0.1, "weight_decay_mask": KERNEL_ONLY}),
    ("yogi", {}),
    ("lamb", {}),
    ("lamb", {"weight_decay": 0.1, "eps_root": 1e-9}),
    ("lars", {"trust_coefficient": 0.5}),
    (
        "lars",
        {"weight_decay": 0.1, "weight_decay_mask": KERNEL_ONLY, "trust_ratio_mask": KERNEL_ONLY},
    ),
    ("lars", {"trust_coefficient": 0.5, "eps": 1e-3, "nesterov": True}),
    ("adafactor", {}),
    ("adafactor", {"min_dim_size_to_factor": 2, "momentum": 0.9, "dtype_momentum": None}),
    ("adafactor", {"min_dim_size_to_factor": 2, "clipping_threshold": 0.5, "decay_rate": 0.5}),
    ("adafactor", {"clipping_threshold": None, "multiply_by_parameter_scale": False}),
    ("adafactor", {"weight_decay_rate": 0.01, "weight_decay_mask": KERNEL_ONLY}),
    ("ademamix", {}),
    ("ademamix", {"b3": optax.linear_schedule(0.5, 0.75, 64), "alpha": 2.0, **DECAY}),
]
SCALERS = [
    ("trace", {"decay": 0.9, "nesterov": True}),
    ("scale_by_rss", {}),
    ("scale_by_rms", {"bias_correction": True}),
    ("scale_by_adadelta", {}),
    ("scale_by_adam", {}),
]


def _chain_with_learning_rate(*transforms):
    return lambda learning_rate: optax.chain(
        *transforms, optax.scale_by_learning_rate(learning_rate)
    )


def _bind_options(factory, options):
    return lambda learning_rate: factory(learning_rate, **options)


# Each case is a pair of functions of the learning rate: this library's, then optax's.
CASES = {
    **{
        f"{name}({', '.join(options)})": tuple(
            _bind_options(get_factory(library, name), options) for library in (jl, optax)
        )
        for name, options in FACTORY_OPTIONS
    },
    **{
        name: tuple(
            _chain_with_learning_rate(getattr(library, name)(**options)) for library in (jl, optax)
        )
        for name, options in SCALERS
    },
    "sutskever": (
        _bind_options(jl.sgd, {"momentum": 0.9, "nesterov": True, "lr_in_momentum": True}),
        lambda learning_rate: optax.chain(
            optax.sgd(learning_rate), optax.trace(0.9, nesterov=True)
        ),
    ),
    "rmsprop, learning rate after momentum": (
        _bind_options(jl.rmsprop, {"momentum": 0.9, "lr_in_momentum": False}),
        _chain_with_learning_rate(optax.scale_by_rms(), optax.trace(0.9)),
    ),
    "coupled decay": (
        _bind_options(jl.adam, DECAY),
        _chain_with_learning_rate(optax.add_decayed_weights(**DECAY), optax.scale_by_adam()),
    ),
    "decoupled decay": (
        _bind_options(jl.adagrad, {**DECAY, "decoupled_weight_decay": True}),
        _chain_with_learning_rate(optax.scale_by_rss(), optax.add_decayed_weights(**DECAY)),
    ),
}


def decay_learning_rate(count):
    return 0.01 / (1 + 0.05 * count.astype(float))


def run_with_promotion(tx, params, gradients):
    with jax.numpy_dtype_promotion("standard"):  # optax's own transforms need it
        return run_steps(tx, params, gradients)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("dtype", "learning_rate", "tolerance"),
    [
        pytest.param("float64", 0.01, 1e-10, marks=pytest.mark.slow),
        ("float64", decay_learning_rate, 1e-10),
        pytest.param("float32", decay_learning_rate, 2e-5, marks=pytest.mark.slow),
    ],
    ids=["float64-constant", "float64-changing", "float32-changing"],
)
def test_200_steps_follow_optax(case, dtype, learning_rate, tolerance):
    tx, optax_tx = (factory(learning_rate) for factory in CASES[case])
    run_both = jax.jit(
        lambda *data: (run_with_promotion(tx, *data)[0], run_with_promotion(optax_tx, *data)[0])
    )
    with jax.enable_x64(dtype == "float64"):
        for scale in (1.0, 1e-4):
            start = generate_tree(0, dtype, scale=scale / 100)
            results = run_both(start, generate_tree(1, dtype, steps=200, scale=scale))
            # optax's RAdam loses three digits in float32. test_radam.py compares with float64.
            tolerance_factor = 500 if (dtype, case[:5]) == ("float32", "radam") else 1
            if dtype == "float64" and case.startswith("adafactor"):
                tolerance_factor = 1e4  # optax computes its β in float32
            assert compute_relative_distance(*results, start) < tolerance * tolerance_factor


@pytest.mark.parametrize(
    ("name", "options"), [FACTORY_OPTIONS[i] for i in (1, 3, 8, 11, 14, 19, 21, 28)]
)
def test_state_fields_equal_the_optax_fields_of_the_same_name(name, options):
    data = generate_tree(0), generate_tree(1, steps=20)
    state, optax_state = (
        run_with_promotion(getattr(library, name)(0.01, **options), *data)[1]
        for library in (jl, optax)
    )
    for field in set(state._fields) - {"count"}:
        expected = flatten_to_float64(optax.tree.get(optax_state, field))
        np.testing.assert_allclose(
            flatten_to_float64(getattr(state, field)), expected, rtol=2e-5, atol=1e-7
        )


OTHER_DEFAULTS = {  # the documented differences
    "adadelta": {"learning_rate": 1.0, "rho": 0.95},
    "adafactor": {"dtype_momentum": None},
    "adan": {"eps_root": 0.0},
}


@pytest.mark.parametrize("name", sorted({*jl.OPTIMIZERS, *dict(SCALERS)} - {"soap"}))
def test_signature_extends_that_of_optax(name):
    def get_parameters(factory):
        parameters = inspect.signature(factory).parameters.values()
        return {p.name: (p.kind, p.default) for p in parameters}

    actual, expected = get_parameters(getattr(jl, name)), get_parameters(get_factory(optax, name))
    expected |= {key: (expected[key][0], x) for key, x in OTHER_DEFAULTS.get(name, {}).items()}
    assert list(actual.items())[: len(expected)] == list(expected.items())
    assert all(
        actual[k][0] is inspect.Parameter.KEYWORD_ONLY for k in actual.keys() - expected.keys()
    )


@pytest.mark.parametrize("name", ["adam", "amsgrad", "adamax", "nadam", "radam", "lion", "yogi"])
def test_random_hyperparameters_follow_optax(name):
    @jax.jit
    def run_both(start, gradients, *hyperparameters):
        return [
            run_with_promotion(getattr(x, name)(*hyperparameters), start, gradients)[0]
            for x in (jl, optax)
        ]

    @given(st.floats(1e-4, 1), st.floats(0, 0.99), st.floats(0, 0.999), st.integers(0, 999))
    def check_parity(learning_rate, b1, b2, seed):
        start, gradients = generate_tree(seed, "float64"), generate_tree(seed, "float64", steps=50)
        assert (
            compute_relative_distance(*run_both(start, gradients, learning_rate, b1, b2), start)
            < 1e-10
        )

    with jax.enable_x64():
        check_parity()
