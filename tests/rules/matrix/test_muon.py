"""Muon against optax and the SVD: accuracy, stacked layers, and distribution over a mesh."""

import functools
import inspect

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optax.contrib import MuonDimensionNumbers as Numbers

import jaxopt_lessons as jl
from tests.support import (
    apply_step,
    compute_relative_distance,
    create_mesh,
    flatten_to_float64,
    run_steps,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

DEFAULT_COEFFICIENTS = 5 * [(3.4445, -4.775, 2.0315)]
SHAPES = {"bias": (5,), "square": (6, 6), "tall": (12, 3), "wide": (4, 9)}


def generate_named_leaves(shapes, seed=0, leading_shape=(), dtype="float32"):
    rng = np.random.default_rng(seed)
    return {
        name: jnp.asarray(rng.normal(size=leading_shape + shape), dtype)
        for name, shape in shapes.items()
    }


def compute_update_at_zero(tx, gradients):
    return tx.update(gradients, tx.init(gradients), jax.tree.map(jnp.zeros_like, gradients))[0]


def orthogonalize_by_svd(matrix, rows=DEFAULT_COEFFICIENTS):
    u, s, v = np.linalg.svd(np.asarray(matrix, "float64"), full_matrices=False)
    s = s / np.linalg.norm(s)
    for a, b, c in rows:
        s = a * s + b * s**3 + c * s**5
    return u * s @ v


def compute_relative_error(actual, expected):
    return np.linalg.norm(
        flatten_to_float64(actual) - flatten_to_float64(expected)
    ) / np.linalg.norm(flatten_to_float64(expected))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "beta": 0.8, "ns_steps": 8, "adam_learning_rate": 0.003, "eps": 1e-3},
        {"weight_decay": 0.1, "adam_weight_decay": 0.3, "consistent_rms": 0.2, "adam_b2": 0.9},
        {"weight_decay": 0.1, "weight_decay_mask": lambda p: {k: k != "wide" for k in p}},
        {"ns_coeffs": "dion", "adaptive": True},
        *({"preconditioning": method} for method in ("spectral", "aol", "schatten")),
        {"muon_weight_dimension_numbers": dict.fromkeys(SHAPES) | {"tall": Numbers(1, [0])}},
    ],
    ids=lambda options: ",".join(options),
)
def test_muon_follows_optax_and_continues_its_run(options, standard_promotion):
    learning_rate = optax.linear_schedule(0.02, 0.001, 30)
    tx, optax_tx = jl.muon(learning_rate, **options), optax.contrib.muon(learning_rate, **options)
    with jax.enable_x64():
        start, gradients = (
            generate_named_leaves(SHAPES, dtype=float),
            generate_named_leaves(SHAPES, 1, (20,), float),
        )
        middle, old = run_steps(optax_tx, start, gradients)
        assert compute_relative_distance(run_steps(tx, start, gradients)[0], middle, start) < 1e-7
        if not options:
            end, _ = run_steps(tx, middle, gradients, jl.convert_state(old, tx, middle))
            assert (
                compute_relative_distance(
                    end, run_steps(optax_tx, middle, gradients, old)[0], middle
                )
                < 1e-7
            )


def test_signature_extends_that_of_optax():
    actual, expected = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (jl.muon, optax.contrib.muon)
    )
    assert actual[: len(expected)] == expected


@pytest.mark.parametrize(
    "optimizer", [jl.muon, functools.partial(jl.muon, normuon_beta=0.9), jl.soap]
)
@pytest.mark.parametrize("axis", [0, 1])
def test_stacked_layers_step_as_separate_ones(optimizer, axis):
    shapes = {"kernel": (3, 4, 4), "bias": (3, 4), "attention.query.kernel": (3, 4, 2, 2)}
    start, gradients = generate_named_leaves(shapes), generate_named_leaves(shapes, 1, (4,))
    gradients = {
        k: x * jnp.array([1.0, 10, 100]).reshape(3, *(x.ndim - 2) * [1])
        for k, x in gradients.items()
    }
    expected = jax.vmap(lambda *run: run_steps(optimizer(0.1), *run)[0], (0, 1), axis)(
        start, gradients
    )
    moved = [
        jax.tree.map(lambda x, k=k: jnp.moveaxis(x, k, k + axis), t)
        for k, t in enumerate((start, gradients))
    ]
    assert (
        compute_relative_error(run_steps(optimizer(0.1, layer_axis=axis), *moved)[0], expected)
        < 1e-3
    )


def generate_matrix_with_spectrum(values, columns):
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(n, len(values))))[0] for n in (len(values), columns))
    return jnp.asarray(u * values @ v.T, "float32")


SPECTRA = {
    "ill-conditioned": np.geomspace(1, 1e-4, 256),
    "rank 1": np.eye(256)[0],
    "rank 8": np.eye(256)[:8].sum(0),
}


def simulate_matmul_precision(function, mantissa_bits):
    """Run a function as an accelerator would, which rounds the operands of a default matmul."""

    def evaluate_jaxpr(jaxpr, constants, *arguments):
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read_variable(variable):
            return variable.val if hasattr(variable, "val") else values[variable]

        for equation in jaxpr.eqns:
            inputs, params = list(map(read_variable, equation.invars)), dict(equation.params)
            if equation.primitive.name == "dot_general" and "HIGHEST" not in str(
                params["precision"]
            ):
                inputs = [jax.lax.reduce_precision(x, 8, mantissa_bits) for x in inputs]
            for key in params.keys() & {"jaxpr", "body_jaxpr"}:
                params[key] = rewrite_jaxpr(params[key])
            if "branches" in params:
                params["branches"] = tuple(map(rewrite_jaxpr, params["branches"]))
            if equation.primitive.name == "custom_jvp_call":
                outputs = jax.extend.core.jaxpr_as_fun(params["call_jaxpr"])(*inputs)
            else:
                outputs = equation.primitive.bind(*inputs, **params)
            outputs = outputs if equation.primitive.multiple_results else [outputs]
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read_variable, jaxpr.outvars))

    def rewrite_jaxpr(closed):
        run = functools.partial(evaluate_jaxpr, closed.jaxpr, closed.consts)
        return jax.make_jaxpr(run)(*closed.in_avals)

    return lambda x: jax.extend.core.jaxpr_as_fun(rewrite_jaxpr(jax.make_jaxpr(function)(x)))(x)[0]


@pytest.mark.parametrize("values", SPECTRA)
@pytest.mark.parametrize("columns", [256, 768])
def test_accuracy_on_ill_conditioned_gradients_at_each_matmul_precision(values, columns):
    gradient = generate_matrix_with_spectrum(SPECTRA[values], columns)
    expected = -orthogonalize_by_svd(gradient) * (columns / 256) ** 0.5

    def measure_error(mantissa_bits, **options):
        update = functools.partial(compute_update_at_zero, jl.muon(1.0, **options))
        return compute_relative_error(
            simulate_matmul_precision(update, mantissa_bits)(gradient), expected
        )

    assert max(measure_error(10), measure_error(7)) < 1e-3  # TF32 and bfloat16
    if values == "ill-conditioned":  # the error that the default precision of Muon avoids
        assert 1e-3 < measure_error(10, matmul_precision="default") < 0.05
        assert 1e-2 < measure_error(7, matmul_precision="default") < 0.25


@settings(max_examples=10)
@given(st.integers(-20, 120), st.integers(0, 99))
def test_the_update_is_scale_invariant(exponent, seed):
    gradient = generate_named_leaves({"w": (8, 20)}, seed)["w"]
    update = compute_update_at_zero(jl.muon(1.0, eps=0.0), gradient * 2.0**exponent)
    assert compute_relative_error(update, -orthogonalize_by_svd(gradient) * 2.5**0.5) < 1e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_loses_only_the_last_rounding(dtype):
    # The norm of this gradient overflows float16.
    gradient = jnp.sign(generate_named_leaves({"w": (128, 256)}, dtype=dtype)["w"]) * 3
    assert (
        compute_relative_error(
            compute_update_at_zero(jl.muon(1.0), gradient),
            -orthogonalize_by_svd(flatten_to_float64(gradient).reshape(128, 256)) * 2**0.5,
        )
        < 4e-3
    )
    assert not compute_update_at_zero(jl.muon(1.0), 0 * gradient).any()


@pytest.mark.parametrize("shape", [(6, 6), (4, 12)])
@pytest.mark.parametrize(
    ("steps", "row_indices"), [(2, [1, 2]), (3, [0, 1, 2]), (5, [0, 1, 2, 2, 2])]
)
def test_a_coefficient_table_supports_any_step_count(shape, steps, row_indices):
    table, gradient = (
        np.array([(3, -4, 2), (2, -1.5, 0.5), (1.5, -0.5, 0)]),
        generate_named_leaves({"w": shape})["w"],
    )
    expected = -orthogonalize_by_svd(gradient, table[row_indices]) * (shape[1] / shape[0]) ** 0.5
    for wrap in (lambda muon: muon, optax.inject_hyperparams):
        tx = wrap(jl.muon)(1.0, table.tolist(), steps)
        assert (
            compute_relative_error(tx.update(gradient, tx.init(gradient), gradient)[0], expected)
            < 1e-5
        )
        assert (
            compute_relative_error(
                jax.jit(tx.update)(gradient, tx.init(gradient), gradient)[0], expected
            )
            < 1e-5
        )


@pytest.mark.parametrize(
    ("name", "low", "high"), [("muon", 0.46, 1.21), ("polar_express", 0.72, 1.13)]
)
def test_named_coefficients_reach_their_published_intervals(name, low, high):
    values = np.geomspace(1, 1.001e-3, 32)
    tx = jl.muon(1.0, name, preconditioning="spectral")
    singular_values = np.linalg.svd(
        compute_update_at_zero(tx, generate_matrix_with_spectrum(values, 64)) / 2**0.5,
        compute_uv=False,
    )
    assert low < singular_values.min() < low + 0.05
    assert singular_values.max() < high


def test_normuon_follows_its_paper():
    gradients = np.asarray(generate_named_leaves({"w": (6, 8, 5)})["w"]) * np.geomspace(
        1, 100, 5, dtype="float32"
    )
    m, v, weights = 0, 0, 0
    for gradient in gradients:
        m = 0.95 * m + 0.05 * gradient
        o = orthogonalize_by_svd(m)
        v = 0.9 * v + 0.1 * (o**2).mean(0)
        weights -= o / v**0.5 * np.linalg.norm(o) / np.linalg.norm(o / v**0.5)
    tx = jl.muon(1.0, nesterov=False, normuon_beta=0.9)
    assert compute_relative_error(run_steps(tx, jnp.zeros((8, 5)), gradients)[0], weights) < 1e-4


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("spec", [(), ("x", "y"), (None, ("x", "y"))], ids=str)
def test_the_flops_are_distributed_over_a_mesh(axis_type, spec):
    shapes = {"square": (128, 128), "tall": (512, 128), "wide": (100, 256), "stack": (8, 64, 64)}
    tx = jl.muon(0.1, layer_axis={"stack": 0})

    def compile_and_step(params):
        compiled = (
            jax.jit(functools.partial(apply_step, tx))
            .lower(params, tx.init(params), params)
            .compile()
        )
        return compiled(params, tx.init(params), params), compiled.cost_analysis()["flops"]

    params = jax.device_put(
        generate_named_leaves(shapes), jax.NamedSharding(create_mesh(axis_type), jax.P(*spec))
    )
    ((end, state), flops), (expected, single_device_flops) = (
        compile_and_step(params),
        compile_and_step(generate_named_leaves(shapes)),
    )
    assert flops <= single_device_flops / 4
    assert compute_relative_distance(end, expected[0], params) < 1e-4
    for name, param in params.items():
        for leaf in (end[name], state.mu[name]):
            assert leaf.sharding.is_equivalent_to(param.sharding, param.ndim)


def test_an_unknown_coefficient_table_lists_the_valid_names():
    with pytest.raises(ValueError, match=r"ns_coeffs must be one of \('standard', .*got 'polar'"):
        jl.muon(0.1, ns_coeffs="polar")
