"""Closure conversion: a computation as a function of all the values that it reads."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, Var

from jaxopt_lessons.numerics.dtypes import is_trainable


def convert_closure(
    compute: Callable[[], jax.Array],
) -> tuple[Callable[..., jax.Array], list[jax.Array]]:
    """Return `function` and `arguments` such that `function(*arguments)` is `compute()`.

    Unlike with `jax.closure_convert`, the arguments include integer arrays and float literals.
    """
    traced, literals = jax.make_jaxpr(compute)(), {}

    def hoist_literal(atom: Literal | Var) -> Literal | Var:
        if not (isinstance(atom, Literal) and is_trainable(jnp.result_type(atom.val))):
            return atom
        literals[variable := Var(atom.aval)] = atom.val
        return variable

    equations = [x.replace(invars=list(map(hoist_literal, x.invars))) for x in traced.jaxpr.eqns]
    debug_info = traced.jaxpr.debug_info.with_unknown_names()
    jaxpr = traced.jaxpr.replace(eqns=equations, invars=list(literals), debug_info=debug_info)
    constant_count = len(traced.consts)

    def function(*arguments: jax.Array) -> jax.Array:
        return jax.core.eval_jaxpr(jaxpr, arguments[:constant_count], *arguments[constant_count:])[
            0
        ]

    return function, [*traced.consts, *literals.values()]
