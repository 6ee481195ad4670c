"""Every rule lowers for GPUs and TPUs."""

import jax
import pytest

from tests.support import RULES, create_donated_step, mark_slow_rules


@pytest.mark.parametrize("name", mark_slow_rules(RULES))
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_a_step_lowers_for_cuda_and_tpu_without_custom_calls(name, state_dtype):
    jitted, inputs = create_donated_step(RULES[name], state_dtype)
    leaves, treedef = jax.tree.flatten(inputs)
    flat_step = jax.jit(lambda *leaves: jax.tree.leaves(jitted(*treedef.unflatten(leaves))))
    exported = jax.export.export(flat_step, platforms=["cuda", "tpu"])(*leaves)
    assert exported.platforms == ("cuda", "tpu")
    # SOAP's eigenvectors come from each platform's own library.
    assert ("stablehlo.custom_call" in exported.mlir_module()) == (name == "soap")
