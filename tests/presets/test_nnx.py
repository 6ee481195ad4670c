"""A torch run continued in `nnx.Optimizer`, with batch statistics, groups and a plateau."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxopt_lessons import presets


def test_there_and_back(torch32):
    torch, ours = torch32, presets.torch
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3, bias=False), torch.nn.BatchNorm1d(3))
    groups = [{"params": layer.parameters()} for layer in model]
    optimizer = torch.optim.AdamW(groups, lr=0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    inputs = torch.randn(8, 3)

    def torch_step():
        optimizer.zero_grad()
        (model(inputs) - inputs).square().sum().backward()
        optimizer.step()

    torch_step()
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(nnx.Linear(3, 3, use_bias=False, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))
    mapping = {f"layers.{path}": entry for path, entry in {**presets.FLAX, "*": "*"}.items()}
    nnx.update(net, ours.import_weights(model, nnx.state(net), mapping))
    np.testing.assert_array_equal(net.layers[1].mean[...], model[1].running_mean)
    shared = {"model": model, "mapping": mapping, "scheduler": scheduler}
    tx, state = ours.from_optimizer(optimizer, nnx.state(net, nnx.Param), **shared)
    trainer = nnx.Optimizer(net, tx, wrt=nnx.Param)
    trainer.opt_state = jax.tree.unflatten(
        jax.tree.structure(trainer.opt_state), jax.tree.leaves(state)
    )

    x = jnp.asarray(inputs.numpy())
    with jax.numpy_dtype_promotion("standard"):
        trainer.update(net, nnx.grad(lambda net: jnp.square(net(x) - x).sum())(net))
    torch_step()
    np.testing.assert_allclose(net.layers[0].kernel[...].T, model[0].weight.detach(), atol=1e-5)

    for _ in range(2):
        trainer.opt_state = ours.step_scheduler(trainer.opt_state, 1.0)
    ours.to_optimizer(optimizer, nnx.state(net, nnx.Param), trainer.opt_state, **shared)
    assert scheduler.get_last_lr() == pytest.approx([0.01, 0.01])
