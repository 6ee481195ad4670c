"""The update of one leaf: run the rule's step, and store each slot and the update."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine.inputs import Leaf, LeafInputs, StepContext
from jaxopt_lessons.engine.rule import Rule
from jaxopt_lessons.numerics import bfloat16x2, dtypes, noise
from jaxopt_lessons.numerics.arithmetic import stop_gradient_at_zero
from jaxopt_lessons.numerics.blocks import broadcast_blocks
from jaxopt_lessons.numerics.quantization import Coded, is_quantized
from jaxopt_lessons.numerics.rounding import round_update
from jaxopt_lessons.numerics.storage import FloatStorage, QuantizedStorage, Storage, StoredSlot
from jaxopt_lessons.pytree.buffers import Shape
from jaxopt_lessons.pytree.dataclass import PyTree

type LeafResult = tuple[jax.Array, Mapping[str, StoredSlot]]


@jax.jit  # traced once per shape, not once per leaf
def update_leaf(context: StepContext, leaf: Leaf) -> LeafResult:
    """Return the update and the new slots."""
    inputs = LeafInputs(context, leaf)
    scales = _compute_new_scales(context, leaf)
    pair = _compute_new_pair(context, leaf, scales)
    writer = _SlotWriter(inputs, scales, pair)

    step = _run_step(inputs, writer.stored, writer.write_slot)
    if inputs.engine_decay is not None and inputs.settings.decoupled_weight_decay:
        step = step + inputs.rule.learning_rate * inputs.engine_decay * inputs.param

    return writer.write_update(-step if inputs.settings.descend else step), writer.stored | pair


@jax.jit
def compute_summands(context: StepContext, leaf: Leaf) -> Mapping[str, jax.Array]:
    """One leaf's terms of the rule's sums over the tree."""
    inputs = LeafInputs(context, leaf)
    view = inputs.create_view(leaf.slots)
    return inputs.rule.summands(inputs.compute_clamped_grad(), view, inputs.prepared)


def _run_step(
    inputs: LeafInputs,
    stored: Mapping[str, StoredSlot],
    write: Callable[[str, jax.Array], jax.Array],
) -> jax.Array:
    """`write` puts a slot in `stored`, and returns the value with which the rule continues."""

    def validate_and_write(name: str, value: jax.Array) -> jax.Array:
        old = inputs.slots[name]
        value = _validate_output(inputs.rule, f"the slot {name!r}", value, old.shape)
        if jnp.iscomplexobj(value) and not jnp.iscomplexobj(old):
            raise TypeError(f"The slot {name!r} is real, but its new value is complex.")
        return write(name, value)

    grad, slots = inputs.compute_clamped_grad(), inputs.create_view(stored, validate_and_write)
    step = inputs.backend.run_step(inputs.rule, grad, slots, inputs.prepared)
    return _validate_output(inputs.rule, "its step", step, grad.shape)


def _validate_output(rule: Rule, description: str, value: PyTree, shape: Shape) -> jax.Array:
    if value is None:
        raise TypeError(f"{type(rule).__name__} gives {description} the value None.")
    if (array := jnp.asarray(value)).shape != shape:
        raise ValueError(
            f"{type(rule).__name__} gives {description} the shape {array.shape}, not {shape}."
        )
    return array


def _compute_new_scales(context: StepContext, leaf: Leaf) -> dict[str, jax.Array]:
    """The scale pass: run the step without storing it, for the scales of the quantized slots.

    No element can be quantized before the maximum of its block is known, and computing the
    elements twice costs less than storing them in float32.
    """
    old_scales = {name: x.scales for name, x in leaf.slots.items() if is_quantized(x)}
    if not old_scales:
        return {}
    inputs, values = LeafInputs(*context.backend.isolate_pass((context, leaf))), {}
    stored = dict(inputs.leaf.slots)

    def record(name: str, value: jax.Array) -> jax.Array:
        stored[name] = values[name] = value
        return value

    _run_step(inputs, stored, record)
    if not (names := [name for name in old_scales if name in values]):
        return {}
    nonfinite_source = jnp.abs(inputs.grad) if jnp.iscomplexobj(inputs.grad) else inputs.grad
    grid_shape = old_scales[names[0]].shape
    scales = context.backend.compute_scales(
        [values[name] for name in names], grid_shape, nonfinite_source
    )
    return {
        name: context.options.select(x, old_scales[name])
        for name, x in zip(names, scales, strict=True)
    }


def _compute_new_pair(
    context: StepContext, leaf: Leaf, scales: Mapping[str, jax.Array]
) -> dict[str, PyTree]:
    """The two slots that `packed` will store in one array, if the backend computes them first."""
    is_needed = context.options.has_paired_slots and context.backend.precomputes_pairs
    if not (is_needed and (names := bfloat16x2.select_paired_slots(leaf.slots))):
        return {}
    inputs = LeafInputs(context, leaf)
    inputs.storages |= {x: bfloat16x2.TruncatingStorage(leaf.slots[x].dtype) for x in names}
    writer = _SlotWriter(inputs, scales, {})
    _run_step(inputs, writer.stored, writer.write_slot)
    return {name: writer.stored[name] for name in names}


class _SlotWriter:
    """Stores the results of a step.

    A slot is written as soon as the rule assigns it, and the rule continues with the value read
    back. So the step follows from the state as it is stored, and no second copy is needed.
    """

    def __init__(
        self, inputs: LeafInputs, scales: Mapping[str, jax.Array], pair: Mapping[str, jax.Array]
    ) -> None:
        self.inputs, self.scales = inputs, scales
        self.leaf, self.context, self.backend = inputs.leaf, inputs.context, inputs.backend
        # Paired slots are read back through the packed array, which XLA merges with the output.
        unpacked = pair and bfloat16x2.unpack_bfloat16x2(bfloat16x2.pack_bfloat16x2(*pair.values()))
        self.precomputed = dict(zip(pair, unpacked, strict=True))
        self.stored = dict(self.leaf.slots)
        self.written: dict[str, jax.Array] = {}

    def write_slot(self, name: str, value: jax.Array) -> jax.Array:
        inputs = self.inputs
        storage: Storage = inputs.storages[name]
        if isinstance(storage, QuantizedStorage):
            storage = dataclasses.replace(storage, scales=self.scales[name])
        elif self.scales and value.shape == inputs.grad.shape:
            value = self._order_after_scale_pass(value)
        random_bits = self._generate_bits(name, value)
        if (should_apply := self.context.options.should_apply) is not None:
            value = jnp.where(should_apply, value, inputs.slots[name])  # which rounds to itself
        guarded = self._guard(name, value, storage) if isinstance(storage, FloatStorage) else value
        stored: PyTree = self.precomputed.get(name)
        self.stored[name] = stored = (
            storage.write(guarded, random_bits) if stored is None else stored
        )
        value = storage.read_written(stored, value, inputs.compute_dtype)
        self.written[name] = value
        return stop_gradient_at_zero(value) if inputs.specs[name].squared else value

    def write_update(self, update: jax.Array) -> jax.Array:
        leaf, grad, options = self.leaf, self.inputs.grad, self.context.options
        if (momentum := self._get_written_momentum()) is None:
            update = update + jax.lax.stop_gradient(grad - grad).real  # NaN if grad is not finite
        elif len(self.written) == 1:  # so that this cheap a step need not read the gradient again
            grad = momentum
        if options.should_apply is not None:
            update = jnp.where(options.should_apply, update, 0)
        dtype = dtypes.get_update_dtype(leaf.grad, leaf.param)
        dtype = dtypes.get_upcast_dtype(dtype) if options.upcast else dtype
        salt = leaf.salts.get(noise.WEIGHT)
        return round_update(update, dtype, leaf.param, grad, self.context.seeds, salt)

    def _guard(self, name: str, value: jax.Array, storage: FloatStorage) -> jax.Array:
        """Saturate a float slot, and make the first momentum NaN where the gradient is not finite.

        Clamping and saturation would otherwise hide an infinite gradient. In a quantized slot,
        the scales carry it.
        """
        inputs, spec = self.inputs, self.inputs.specs[name]
        # Weight decay that a rule adds to the gradient itself is not clamped.
        is_bounded = spec.bounded and inputs.engine_decay is inputs.settings.weight_decay
        saturates = not is_bounded or storage.dtype == jnp.float16
        value = storage.saturate(value) if saturates else value
        is_first_momentum = spec.momentum and self._get_written_momentum() is None
        if is_first_momentum and value.shape == inputs.grad.shape:
            source, should_apply = inputs.grad, self.context.options.should_apply
            source = source if should_apply is None else jnp.where(should_apply, source, 0)
            return value + (source - source).real
        return self.backend.materialize_slot(value) if saturates else value

    def _order_after_scale_pass(self, value: jax.Array) -> jax.Array:
        scales = next(iter(self.scales.values())).astype(self.inputs.compute_dtype)
        return self.backend.order_after(value, lambda: broadcast_blocks(scales, value.shape))

    def _get_written_momentum(self) -> jax.Array | None:
        """The first momentum slot that has been written."""
        return next(
            (x for name, x in self.written.items() if self.inputs.specs[name].momentum), None
        )

    def _generate_bits(self, name: str, value: jax.Array) -> jax.Array | None:
        seeds, salt, old = self.context.seeds, self.leaf.salts.get(name), self.leaf.slots[name]
        if seeds is None or salt is None:
            return None
        grad = self.inputs.grad if value.shape == self.inputs.grad.shape else value
        if not isinstance(old, Coded):
            return noise.generate_float_bits(seeds, salt, old, grad)
        return noise.generate_quantization_bits(seeds, salt, grad, self.inputs.specs[name].squared)
