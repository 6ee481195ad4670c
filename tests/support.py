"""Shared test helpers: the lists of rules, random trees, and training loops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest

import jaxopt_lessons as jl


def get_factory(library, name):
    """The factory `name` of `library`, or of `optax.contrib` if `library` lacks it."""
    return getattr(library, name, None) or getattr(optax.contrib, name)


class Textbook(jl.Rule):
    """A user's own rule, written without handling precision or overflow."""

    beta: float = 0.9

    def slots(self):
        return {"mean": jl.Slot(), "square": jl.Slot(squared=True)}

    def step(self, grad, slots, t):
        slots.mean = self.beta * slots.mean + (1 - self.beta) * grad
        slots.square = 0.99 * slots.square + 0.01 * (grad * grad.conj()).real
        return self.learning_rate * slots.mean / (jnp.sqrt(slots.square) + 1e-8)


def textbook(learning_rate, weight_decay=None, state_dtype=None):
    return jl.from_rule(Textbook(learning_rate), weight_decay, state_dtype=state_dtype)


# A rule joins every contract by being listed here, or in `jl.OPTIMIZERS`.
RULES = {
    **jl.OPTIMIZERS,
    "momentum": functools.partial(jl.sgd, momentum=0.9, nesterov=True),
    "centered": functools.partial(jl.rmsprop, centered=True, momentum=0.9),
    "nadam_decay": functools.partial(jl.nadam, momentum_decay=0.004),
    "lazy": functools.partial(jl.adam, lazy=True),
    "textbook": textbook,
}
# SOAP's first update only initializes its eigenbases.
FIRST_UPDATE_IS_ZERO = {"soap"}
# These differ from a listed rule only in their default weight decay.
DISTINCT_RULES = {k: v for k, v in RULES.items() if k not in ("adamw", "adamaxw", "nadamw")}

# The quick tests run on these. For the others, the same tests are marked slow.
TYPICAL_RULES = ("momentum", "adadelta", "adam", "lamb", "textbook")
OTHER_RULES = tuple(name for name in RULES if name not in TYPICAL_RULES)

# A step depends on other elements of the leaf, or of the tree. So devices communicate, each shard
# of a `shard_map` is a leaf of its own, and one NaN may spread over its leaf.
NOT_ELEMENTWISE = {"adafactor", "lamb", "lars", "prodigy", "lazy", "muon", "soap"}
# These multiply whole matrices, which needs temporaries, and on a mesh reshards the matrices.
MATRIX_RULES = {"muon", "soap"}
# These sum over the whole tree, so a `shard_map` may replicate their weights but not shard them.
SUM_OVER_THE_TREE = {"prodigy"}
# These have slots that some leaves lack, or that are not shaped like the leaf.
OTHER_SLOTS = {"adafactor", "muon", "soap"}
# These keep one slot in float32 regardless of `state_dtype`.
EXACT_SLOTS = {"schedule_free_adamw", "schedule_free_sgd", "prodigy", "rprop"}
# These reject complex leaves.
REAL_ONLY = {"rprop"}

# The dtypes of the weights and of the state.
PRECISIONS = {
    "float32": ("float32", None),
    "bfloat16_weights": ("bfloat16", None),
    "float16_weights": ("float16", None),
    "bfloat16_state": ("float32", "bfloat16"),
}

INT8_ADAM = jl.adam(1e-3, state_dtype="int8")
MIXED_SHAPES = [(), (3,), (2, 3), (3,), (0,), (40, 40)]


def get_rule_marks(name):
    """The marks of a test case for the rule `name`: `slow` if it is one of `OTHER_RULES`."""
    return [pytest.mark.slow] if name in OTHER_RULES else []


def mark_slow_rules(names):
    """A `pytest.param` for each rule name, with the marks of `get_rule_marks`."""
    return [pytest.param(name, marks=get_rule_marks(name)) for name in names]


every_rule_name = pytest.mark.parametrize("name", mark_slow_rules(DISTINCT_RULES))
every_rule = pytest.mark.parametrize(
    "rule",
    [pytest.param(x, id=name, marks=get_rule_marks(name)) for name, x in DISTINCT_RULES.items()],
)
half_dtypes = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def create_mesh(axis_type):
    """A 4 × 2 mesh of CPU devices, with the axes "x" and "y"."""
    return jax.make_mesh((4, 2), ("x", "y"), 2 * (axis_type,), devices=jax.devices("cpu"))


def generate_normal(seed, *shape):
    """A NumPy array of standard normal values in float64."""
    return np.random.default_rng(seed).normal(size=shape)


def generate_float32(*shape, seed=0):
    """A JAX array of standard normal values in float32."""
    return jnp.asarray(generate_normal(seed, *shape), "float32")


def generate_leaves(shapes=MIXED_SHAPES, dtypes=("float32",), leading_shape=()):
    """A dict with a leaf of standard normal values for each shape and dtype."""
    rng = np.random.default_rng(len(leading_shape))
    return {
        f"{dtype} {index}": jnp.asarray(
            rng.normal(size=leading_shape + shape).astype(jnp.dtype(dtype))
        )
        for index, shape in enumerate(shapes)
        for dtype in dtypes
    }


def generate_tree(seed, dtype="float32", *, steps=None, scale=1.0):
    """A small tree of standard normal values; with `steps`, that many trees stacked on axis 0."""
    rng = np.random.default_rng(seed)
    leading_shape = () if steps is None else (steps,)
    shapes = {"bias": (3,), "kernel": (4, 3)}
    return {
        name: jnp.asarray((scale * rng.normal(size=leading_shape + shape)).astype(jnp.dtype(dtype)))
        for name, shape in shapes.items()
    }


def apply_step(tx, params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def run_steps(tx, params, gradients, state=None):
    """Apply gradients stacked on a leading axis, in one scan. Return the params and the state."""
    start = params, tx.init(params) if state is None else state
    return jax.lax.scan(
        lambda carry, grads: (apply_step(tx, *carry, grads), None), start, gradients
    )[0]


run_steps_jitted = jax.jit(run_steps)


@jax.jit(static_argnums=3)
def repeat_gradient(tx, params, grads, step_count):
    """Apply the same `grads` `step_count` times. Return the params and the state."""
    start = params, tx.init(params)
    return jax.lax.fori_loop(0, step_count, lambda _, carry: apply_step(tx, *carry, grads), start)


def compute_first_update(tx, params, grads):
    return tx.update(grads, tx.init(params), params)[0]


@jax.jit(static_argnums=0)
def _collect_updates(update, start, params, gradients):
    return jax.lax.scan(lambda state, g: update(g, state, params)[::-1], start, gradients)[1]


def collect_updates(tx, gradients):
    """The update for each of the stacked gradients, with the params fixed at zero."""
    params = jax.tree.map(lambda stack: jnp.zeros_like(stack[0]), gradients)
    return _collect_updates(tx.update, tx.init(params), params, gradients)


def flatten_to_float64(tree):
    """All elements of `tree` as one float64 vector."""
    return np.concatenate([np.ravel(x).astype(np.float64) for x in jax.tree.leaves(tree)])


def compute_relative_distance(actual, expected, start):
    """‖actual − expected‖ / ‖expected − start‖, over all the leaves."""
    return np.linalg.norm(
        flatten_to_float64(actual) - flatten_to_float64(expected)
    ) / np.linalg.norm(flatten_to_float64(expected) - flatten_to_float64(start))


def assert_float64_result(tx, gradients, start, expected):
    """Assert that `gradients` take the params from `start` to `expected`, in float64."""
    with jax.enable_x64():
        actual, _ = run_steps_jitted(tx, start, gradients)
        assert compute_relative_distance(actual, expected, start) < 1e-10


def create_donated_step(rule, state_dtype, excluded_dtypes=()):
    """A jitted step and its abstract inputs: a leaf for each weight dtype of `state_dtype`."""
    dtypes = [weights for weights, state in PRECISIONS.values() if state == state_dtype]
    params = [jax.ShapeDtypeStruct((256, 256), x) for x in dtypes if x not in excluded_dtypes]
    tx = rule(1e-3, state_dtype=state_dtype)
    jitted = jax.jit(functools.partial(apply_step, tx), donate_argnums=(0, 1))
    return jitted, (params, jax.eval_shape(tx.init, params), params)
