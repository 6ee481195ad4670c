"""Feeding the same gradients to a framework's optimizer and to ours."""

import functools

import jax
import numpy as np

from tests import support

STEPS = 200
SCALES = (1.0, 1e-4)
TOLERANCE = 1e-10

# Compiling takes most of these tests' time, and the arrays are too small to need fast code.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
follow = quick_jit(
    support.run_steps
)  # optimizers are values, so runs that differ in numbers share it


def start():
    return jax.tree.map(np.array, support.generate_tree(0, "float64"))


def gradients(scale=1.0, steps=STEPS):
    return jax.tree.map(np.array, support.generate_tree(1, "float64", steps=steps, scale=scale))


def window(stacked, begin, end=None):
    return jax.tree.map(lambda x: x[begin:end], stacked)


def as_tensors(torch, arrays):
    return {name: torch.tensor(x, requires_grad=True) for name, x in arrays.items()}


def as_arrays(tensors):
    return {name: tensor.detach().numpy().copy() for name, tensor in dict(tensors).items()}


def follow_torch(optimizer, tensors, stacked, scheduler=None, steps_per_epoch=1, done=0):
    """Step torch through stacked gradients. A tensor that has none there gets none."""
    for index in range(len(next(iter(stacked.values())))):
        for name, tensor in tensors.items():
            trains = name in stacked and tensor.requires_grad
            tensor.grad = tensor.new_tensor(stacked[name][index]) if trains else None
        optimizer.step()
        if scheduler is not None and (done + index + 1) % steps_per_epoch == 0:
            scheduler.step()
    return as_arrays(tensors)


def as_variables(keras, arrays):
    return {name: keras.Variable(x, name=name, dtype="float64") for name, x in arrays.items()}


def keras_runner(optimizer, variables):
    """A compiled run from the present values, which returns the new weights and optimizer state."""
    weights = list(variables.values())
    if not optimizer.built:
        optimizer.build(weights)
    before = [v.value for v in weights], [v.value for v in optimizer.variables]

    def step(carry, grads):
        return optimizer.stateless_apply(carry[1], [grads[n] for n in variables], carry[0]), None

    return quick_jit(lambda stacked: jax.lax.scan(step, before, stacked)[0])


def follow_keras(optimizer, variables, stacked):
    """Step Keras through stacked gradients, and leave the result in its variables."""
    weights, state = keras_runner(optimizer, variables)(stacked)
    targets = [*variables.values(), *optimizer.variables]
    for variable, new in zip(targets, weights + state, strict=True):
        variable.assign(new)
    return {name: variable.numpy() for name, variable in variables.items()}


def assert_follows(ours, theirs, origin, tolerance=TOLERANCE):
    """Every leaf must end within the tolerance of the distance that it travelled."""
    assert ours.keys() == theirs.keys()
    for name in theirs:
        error = np.linalg.norm(np.asarray(ours[name]) - theirs[name])
        assert error <= tolerance * np.linalg.norm(theirs[name] - origin[name]), name


def label(case):
    """A test id for a class name or its keywords."""
    if isinstance(case, dict):
        return ",".join(f"{key}={value}" for key, value in case.items())[:60] or "defaults"
    return case if isinstance(case, str) else None
