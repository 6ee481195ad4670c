"""Optimizer steps to be timed. Each builder returns a function that takes n steps and waits."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import trees
from flax import nnx

SCAN_LENGTH = 10


def step(tx, params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def donating(function):
    return jax.jit(function, donate_argnums=(0, 1))


def _repeated(advance, tx, params, grads):
    params = jax.tree.map(jnp.copy, params)
    return repeat_step(advance, params, jax.tree.map(jnp.copy, tx.init(params)), grads)


def repeat_step(advance, params, state, grads):
    carry = params, state

    def run(times):
        nonlocal carry
        for _ in range(times):
            carry = advance(*carry, grads)
        jax.block_until_ready(carry)

    return run


def jitted(tx, params, grads):
    return _repeated(donating(functools.partial(step, tx)), tx, params, grads)


def unjitted(tx, params, grads):
    return _repeated(functools.partial(step, tx), tx, params, grads)


def unjitted_update(tx, params, grads):
    """`update` alone. The whole un-jitted step also pays for `optax.apply_updates`."""

    def advance(params, state, grads):
        return params, tx.update(grads, state, params)[1]

    return _repeated(advance, tx, params, grads)


def in_chain(tx, params, grads):
    return jitted(optax.chain(optax.clip_by_global_norm(1.0), tx), params, grads)


def in_nnx(tx, params, grads):
    model = nnx.Dict({name: nnx.Param(jnp.copy(leaf)) for name, leaf in params.items()})
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    nnx.update(optimizer, jax.tree.map(jnp.copy, nnx.state(optimizer)))  # it may hold the weights
    grads = nnx.State({name: nnx.Param(leaf) for name, leaf in grads.items()})

    @nnx.jit(donate_argnums=(0, 1))
    def update(optimizer, model, grads):
        optimizer.update(model, grads)

    def run(times):
        for _ in range(times):
            update(optimizer, model, grads)
        optimizer.step[...].block_until_ready()

    return run


def eight_times(interface):
    """Take steps in eights, so that every sample holds whole rounds of accumulation."""

    def build(*arguments):
        run = interface(*arguments)
        return lambda times: run(8 * times)

    return build


def in_scan(tx, params, grads):
    def advance(params, state, grads):
        def body(carry, scale):  # the scale keeps XLA from hoisting work out of the loop
            return step(tx, *carry, jax.tree.map(lambda x: scale.astype(x.dtype) * x, grads)), None

        return jax.lax.scan(body, (params, state), jnp.linspace(0.5, 1.5, SCAN_LENGTH))[0]

    return _repeated(donating(advance), tx, params, grads)


def _training_step(tx, params):
    """Forward, backward and step of a network whose layers are the tree's (kernel, bias) pairs."""

    def loss(params, x):
        leaves = jax.tree.leaves(params)
        for kernel, bias in zip(leaves[::2], leaves[1::2], strict=True):
            x = jnp.tanh(x @ kernel / len(kernel) ** 0.5 + bias)
        return jnp.mean(x**2)

    def advance(params, state, batch):
        return step(tx, params, state, jax.grad(loss)(params, batch))

    batch = jax.random.normal(jax.random.key(0), (32, len(jax.tree.leaves(params)[0])))
    return donating(advance), batch


def training(tx, params, grads):
    advance, batch = _training_step(tx, params)
    return _repeated(advance, tx, params, batch)


def peak_bytes_of_training(tx, params):
    advance, batch = _training_step(tx, params)
    return get_peak_bytes(advance.lower(params, jax.eval_shape(tx.init, params), batch).compile())


def get_peak_bytes(compiled):
    """The memory that the compiler plans for arguments, results and temporaries."""
    plan = compiled.memory_analysis()
    results = plan.output_size_in_bytes - plan.alias_size_in_bytes
    return plan.argument_size_in_bytes + results + plan.temp_size_in_bytes


def in_torch(name, options, params, grads, max_norm=None, module="torch.optim"):
    """The same step by a class of torch's, on the CPU."""
    import torch

    weights = [torch.tensor(np.asarray(leaf)) for leaf in jax.tree.leaves(params)]
    for weight, grad in zip(weights, jax.tree.leaves(grads), strict=True):
        weight.grad = torch.tensor(np.asarray(grad))
    optimizer = getattr(importlib.import_module(module), name)(weights, **options)
    return functools.partial(take_torch_steps, optimizer, weights, max_norm)


def take_torch_steps(optimizer, weights, max_norm, step_count):
    import torch

    for _ in range(step_count):
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(weights, max_norm, foreach=True)
        optimizer.step()


def count_minimum_bytes(tx, params):
    """A step must read the gradients, and read and write the params and the state."""
    return trees.size_in_bytes([3 * [params], 2 * [jax.eval_shape(tx.init, params)]])


def copying(tx, params, grads):
    """One plain pass over as many bytes as a step must move, which is the floor for its time."""
    return copy_bytes(count_minimum_bytes(tx, params))


def copy_bytes(byte_count):
    """One pass that reads half of `byte_count` and writes the other half."""
    array = jnp.zeros((byte_count // 2**16 * 8, 2**10), "float32")  # round sizes are the fastest
    advance = donating(lambda array, state, grads: (array + 1, state))
    return _repeated(advance, optax.identity(), array, None)


def compiling(tx, params, grads):
    """Trace and compile a step from cold caches."""
    shapes = jax.eval_shape(lambda: (params, tx.init(params), grads))

    def run(times):
        for _ in range(times):
            jax.clear_caches()
            donating(functools.partial(step, tx)).lower(*shapes).compile()

    return run
