"""On XLA:CPU, a step with donated buffers allocates no parameter-sized temporary."""

import functools

import jax
import optax
import pytest

import jaxopt_lessons as jl
from tests.support import (
    DISTINCT_RULES,
    MATRIX_RULES,
    NOT_ELEMENTWISE,
    RULES,
    apply_step,
    create_donated_step,
    every_rule_name,
    generate_leaves,
    mark_slow_rules,
)
from tests.transforms.recipes import LEARNING_RATE, RECIPES

INT8_ADAMW = jl.adamw(1e-3, state_dtype="int8")

pytestmark = [
    pytest.mark.usefixtures("cpu_backend"),
    pytest.mark.skipif(
        jax.default_backend() != "cpu", reason="other devices plan memory otherwise"
    ),
]

VARIANTS = {
    "coupled decay": functools.partial(jl.adadelta, weight_decay=0.1),
    "sutskever": functools.partial(jl.sgd, momentum=0.9, lr_in_momentum=True),
    "nesterov": functools.partial(jl.rmsprop, centered=True, momentum=0.9, nesterov=True),
    "lamb with decay": functools.partial(jl.lamb, weight_decay=0.1),
    "lars with decay": functools.partial(jl.lars, weight_decay=0.1),
    "packed": lambda *args, **options: jl.packed(jl.adam(*args, **options)),
}


@pytest.mark.parametrize(
    "name", mark_slow_rules([x for x in RULES | VARIANTS if x not in MATRIX_RULES])
)
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_a_donated_step_has_no_parameter_sized_temporary(name, state_dtype):
    # XLA:CPU cannot upcast float16 within a sum. Sums along an axis need a few rows of memory.
    excluded_dtypes, limit = (
        (["float16"], 16384) if name.split()[0] in NOT_ELEMENTWISE else ([], 4096)
    )
    jitted, inputs = create_donated_step((RULES | VARIANTS)[name], state_dtype, excluded_dtypes)
    assert jitted.lower(*inputs).compile().memory_analysis().temp_size_in_bytes < limit


@pytest.mark.parametrize("name", mark_slow_rules(["adam", "adadelta", "adabelief", "amsgrad"]))
def test_a_donated_step_with_paired_slots_has_no_parameter_sized_temporary(name):
    tx = jl.packed(DISTINCT_RULES[name](0.1, state_dtype="bfloat16"))
    params = generate_leaves([(128, 256)], ["float32", "bfloat16"])
    jitted = jax.jit(functools.partial(apply_step, tx), donate_argnums=(0, 1))
    compiled = jitted.lower(params, tx.init(params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096


@every_rule_name
def test_quantized_init_and_step_have_no_dequantized_temporary(name):
    tx, shapes = DISTINCT_RULES[name](1e-3, state_dtype="int8"), [(512, 512), (521, 503)]
    if name in MATRIX_RULES:  # they need temporaries for matrices, but not for vectors
        shapes = [(512 * 512,), (521 * 503,)]
    params = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
    donated = jax.jit(functools.partial(apply_step, tx), donate_argnums=(0, 1))
    state = jax.eval_shape(tx.init, params)
    for lowered in (jax.jit(tx.init).lower(params), donated.lower(params, state, params)):
        assert lowered.compile().memory_analysis().temp_size_in_bytes < 512 * 512


@pytest.mark.parametrize(
    "transforms",
    [
        (jl.clip_by_global_norm(1.0), INT8_ADAMW),
        (jl.clip_by_global_norm(1.0), jl.presets.torch.AdamW(state_dtype="int8")),
        (jl.clip_by_global_norm(1.0), optax.partition({0: INT8_ADAMW}, lambda params: 0)),
        (optax.clip(1.0), INT8_ADAMW),
    ],
    ids=["adamw", "preset", "partition", "optax.clip"],
)
def test_a_chain_makes_no_float32_copy_for_quantized_state(transforms, standard_promotion):
    tx, params = jl.chain(*transforms), jax.ShapeDtypeStruct((512, 512), "bfloat16")
    step = jax.jit(functools.partial(apply_step, tx), donate_argnums=(0, 1))
    compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.5 * params.size


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("name", ["clip", "skip", "accumulate"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_donated_step_of_a_recipe_has_no_parameter_sized_temporary(name, dtype):
    tx, params = RECIPES[name](jl, LEARNING_RATE), 2 * [jax.ShapeDtypeStruct((256, 256), dtype)]
    jitted = jax.jit(functools.partial(apply_step, tx), donate_argnums=(0, 1))
    lowered = jitted.lower(params, jax.eval_shape(tx.init, params), params)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4096
