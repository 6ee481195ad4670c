"""`chain`: a sequence of transforms that is right on half-precision weights, in any order."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_lessons.engine.state import RuleState
from jaxopt_lessons.engine.transform import (
    FusingTransform,
    Transform,
    UpdateOptions,
    UpdateResult,
    as_optax,
    canonicalize_transform,
    from_optax,
    init_upcast,
    update_inner,
    zero_unless,
)
from jaxopt_lessons.engine.validation import validate_argument
from jaxopt_lessons.numerics.dtypes import has_low_precision
from jaxopt_lessons.pytree.dataclass import MaybeStatic, PyTree, pytree_dataclass, static
from jaxopt_lessons.transforms.clipping import Clipping
from jaxopt_lessons.transforms.precision import allows_stochastic_rounding, downcast_updates


def chain(*transforms: optax.GradientTransformation, stochastic_rounding: bool = True) -> Transform:
    """Apply transforms one after another, as `optax.chain` does, but always in float32 or wider.

    Every transform computes as if half-precision gradients and weights were float32, so it keeps
    float32 state and sees the exact update. The last result is rounded once, stochastically. The
    transforms may be ours or optax's. In float32, results and state are those of `optax.chain`.

    State: a tuple, in which `state[i]` belongs to transform i. Rounding needs a count, so on
    half-precision weights a chain with none of our optimizers has one more entry.

    Args:
        stochastic_rounding: If false, here or in one of the transforms, round to the nearest.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.chain(jl.sgd(0.002), optax.scale(0.5)), jnp.ones(4096, "bfloat16")
    >>> updates, state = tx.update(params, tx.init(params), params)
    >>> round(float(optax.apply_updates(params, updates).astype("float32").mean()), 3)
    0.999
    """
    members = tuple(
        canonicalize_transform(f"chain: transform {i}", tx) for i, tx in enumerate(transforms)
    )
    stochastic_rounding = validate_argument("chain: stochastic_rounding", stochastic_rounding)
    return as_optax(Chain(members, stochastic_rounding and allows_stochastic_rounding(transforms)))


class RoundingState(NamedTuple):
    """How many updates a chain has rounded. It is not `count`, which `optax.tree.get` looks for."""

    roundings: jax.Array


@pytree_dataclass
class Chain(FusingTransform):
    """The `init` and `update` of `chain`."""

    transforms: tuple[MaybeStatic[Transform], ...]
    stochastic_rounding: bool = static()

    def init(self, params: optax.Params) -> tuple[optax.OptState, ...]:
        states = tuple(init_upcast(tx.unwrap(), params) for tx in self.transforms)
        if self.stochastic_rounding and has_low_precision(params) and _find_count(states) is None:
            return *states, RoundingState(jnp.zeros([], jnp.int32))
        return states

    def update_with(
        self,
        options: UpdateOptions,
        gradients: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        /,
        **extra: PyTree,
    ) -> UpdateResult:
        self._check_state(state)
        updates, pending, states = gradients, dataclasses.replace(options, upcast=True), list(state)
        for index, tx in enumerate(member.unwrap() for member in self.transforms):
            if isinstance(clipping := from_optax(tx), Clipping):
                updates, pending = clipping.defer(updates, pending)
                continue
            updates, states[index] = update_inner(
                tx, pending, updates, state[index], params, **extra
            )
            pending = dataclasses.replace(pending, gradient_factors=())
        updates = zero_unless(options.should_apply, pending.scale_gradients(updates))
        if len(state) > len(self.transforms):
            count = optax.safe_increment(state[-1].roundings)
            states[-1] = options.select(RoundingState(count), state[-1])
        if not options.upcast:
            updates = downcast_updates(updates, gradients, params, self._get_seed(states, params))
        return updates, tuple(states)

    def get_stochastic_rounding(self) -> bool:
        return self.stochastic_rounding

    def _check_state(self, state: optax.OptState) -> None:
        length, is_sequence = len(self.transforms), type(state) in (tuple, list)
        extra_types = [type(entry) for entry in state[length:]] if is_sequence else None
        if extra_types in ([], [RoundingState]) and len(state) >= length:
            return
        actual = f"one of {len(state)}" if is_sequence else f"a {type(state).__name__}"
        raise ValueError(
            f"`state` must be a tuple of {length} transforms' states, got {actual}. Pass the "
            "result of this chain's `init`, or of jl.convert_state."
        )

    def _get_seed(self, states: Sequence[optax.OptState], params: optax.Params) -> PyTree:
        if not self.stochastic_rounding:
            return None
        if (count := _find_count(states)) is None and has_low_precision(params):
            raise ValueError(
                "These weights are half precision, but `state` was not made for such weights by "
                "this chain. Give it to jl.convert_state."
            )
        return np.int32(0) if count is None else count


def _find_count(states: Sequence[optax.OptState]) -> jax.Array | None:
    counters: list[PyTree] = [x for x in states if isinstance(x, RuleState | RoundingState)]
    return counters[0][0] if counters else None
