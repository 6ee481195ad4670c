"""Runs that move from torch to JAX and back."""

import io

import jax
import numpy as np
import pytest

from jaxopt_lessons import eval_params, presets
from tests.presets import peers
from tests.presets.network import (
    GROUPS,
    MAPPING,
    half_way,
    in_flax_layout,
    network,
    optimize,
    random_gradients,
)

ours = presets.torch
CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2}),
    ("Adagrad", {"lr_decay": 0.1}),
    ("RMSprop", {"momentum": 0.9, "centered": True}),
    ("Adadelta", {}),
    ("Adam", {"amsgrad": True, "betas": (0.8, 0.9), "maximize": True}),
    ("AdamW", {}),
    ("Adamax", {}),
    ("NAdam", {}),
    ("RAdam", {}),
    ("ASGD", {"lambd": 0.5, "t0": 5}),
    ("RMSpropTF", {"momentum": 0.9, "decoupled_decay": True, "corrected_weight_decay": True}),
]


def reloaded(torch, thing):
    file = io.BytesIO()
    torch.save(thing.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(("name", "settings"), CASES, ids=peers.label)
def test_there_and_back_with_groups_layouts_and_late_and_frozen_parameters(
    torch, timm, name, settings
):
    real = timm.RMSpropTF if name == "RMSpropTF" else getattr(torch.optim, name)
    model, optimizer, scheduler, params = half_way(torch, real, **settings)
    tensors, shared = dict(model.named_parameters()), {"mapping": MAPPING, "steps_per_epoch": 1}
    tx, state = ours.from_optimizer(optimizer, params, model=model, scheduler=scheduler, **shared)
    from_disk = ours.from_state_dict(
        reloaded(torch, optimizer),
        params,
        names=GROUPS[0] + GROUPS[1],
        weights=reloaded(torch, model),
        frozen="still.*",
        scheduler=reloaded(torch, scheduler),
        **shared,
    )
    assert from_disk[0] == tx
    jax.tree.map(np.testing.assert_array_equal, from_disk[1], state)

    # torch goes first, so state that shared its memory would be spoiled.
    half, gradients = peers.as_arrays(tensors), random_gradients(tensors, 3)
    theirs = peers.follow_torch(optimizer, tensors, gradients, scheduler)
    params, state = peers.follow(tx, params, in_flax_layout(gradients), state)
    other, other_tensors = network(torch, seed=1)
    ours.export_weights(other, params, MAPPING)
    peers.assert_follows(peers.as_arrays(other_tensors), theirs, half)

    again, its_scheduler = optimize(torch, real, other_tensors, **settings)
    ours.to_optimizer(again, params, state, model=other, scheduler=its_scheduler, **shared)
    before = jax.tree.map(np.array, state)
    back = peers.follow_torch(again, other_tensors, gradients, its_scheduler)
    peers.assert_follows(back, peers.follow_torch(optimizer, tensors, gradients, scheduler), theirs)
    jax.tree.map(np.testing.assert_array_equal, state, before)


@pytest.mark.parametrize("names_from", ["values", "optimizer", "module", "pairs", "state_dict"])
def test_a_dict_keyed_by_torchs_names_needs_no_mapping(torch, names_from):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    tensors = dict(model.named_parameters())
    optimizer = torch.optim.AdamW(
        tensors.items() if names_from == "optimizer" else tensors.values()
    )
    gradients = random_gradients(tensors, 0)
    half = peers.follow_torch(optimizer, tensors, gradients)
    models = {"module": model, "pairs": model.named_parameters(), "state_dict": model.state_dict()}
    tx, state = ours.from_optimizer(
        optimizer, ours.import_weights(model), model=models.get(names_from)
    )
    assert tx == ours.AdamW()
    theirs = peers.follow_torch(optimizer, tensors, gradients)
    peers.assert_follows(peers.follow(tx, half, gradients, state)[0], theirs, half)


@pytest.mark.parametrize("name", ["SGD", "NAdam"])
def test_a_group_added_after_the_scheduler_that_has_not_stepped_yet(torch, name):
    tensors, gradients = peers.as_tensors(torch, peers.start()), peers.gradients(steps=10)
    settings = {"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {}
    optimizer = getattr(torch.optim, name)([tensors["bias"]], **settings)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    half = peers.follow_torch(optimizer, tensors, gradients, scheduler)
    optimizer.add_param_group({"params": [tensors["kernel"]], "lr": 0.2})
    tx, state = ours.from_optimizer(optimizer, half, scheduler=scheduler, steps_per_epoch=1)
    theirs = peers.follow_torch(optimizer, tensors, gradients, scheduler)
    peers.assert_follows(peers.follow(tx, half, gradients, state)[0], theirs, half)


def test_complex_state_there_and_back(torch):
    origin = {"z": peers.start()["kernel"] * (1 + 2j)}
    gradients = {"z": peers.gradients(steps=10)["kernel"] + 0.3j}
    tensors = peers.as_tensors(torch, origin)
    optimizer = torch.optim.Adam(tensors.values())
    half = peers.follow_torch(optimizer, tensors, gradients)
    tx, state = ours.from_optimizer(optimizer, half)
    params, state = peers.follow(tx, half, gradients, state)
    peers.assert_follows(params, peers.follow_torch(optimizer, tensors, gradients), half)
    again = torch.optim.Adam(tensors.values())
    ours.to_optimizer(again, params, state)
    torch.testing.assert_close(again.state_dict()["state"], optimizer.state_dict()["state"])


def test_bfloat16_weights_and_centered_bfloat16_state(torch):
    tensors = {k: torch.tensor(x).bfloat16().requires_grad_() for k, x in peers.start().items()}
    optimizer = torch.optim.RMSprop(tensors.values(), lr=torch.tensor(0.01), centered=True)
    sum(tensor.sum() for tensor in tensors.values()).backward()
    optimizer.step()
    params = ours.import_weights(
        tensors, jax.tree.map(lambda x: x.astype("bfloat16"), peers.start())
    )
    _, state = ours.from_optimizer(optimizer, params, state_dtype="bfloat16")
    assert params["bias"].dtype == state.variance["bias"].dtype == "bfloat16"
    np.testing.assert_allclose(state.variance["bias"].astype(float), 0.01 - 0.01**2, rtol=5e-3)
    again = torch.optim.RMSprop(tensors.values(), centered=True)
    ours.to_optimizer(again, params, state)
    torch.testing.assert_close(again.state_dict()["state"], optimizer.state_dict()["state"])


def test_tied_weights_go_by_either_name_but_only_once(torch):
    model = torch.nn.Sequential(torch.nn.Embedding(4, 3), torch.nn.Linear(3, 4, bias=False))
    model[1].weight = model[0].weight
    optimizer, weight = torch.optim.Adam(model.parameters()), model[0].weight.detach().numpy()
    _, state = ours.from_optimizer(optimizer, {"1.weight": weight}, model=model)
    assert list(state.mu) == ["1.weight"]
    with pytest.raises(ValueError, match=r"torch ties '0\.weight', '1\.weight'"):
        ours.from_optimizer(optimizer, {"0.weight": weight, "1.weight": weight}, model=model)


def test_equal_tensors_cannot_be_told_apart_by_value(torch):
    params = {"a": np.zeros(2), "b": np.zeros(2)}
    with pytest.raises(ValueError, match=r"'a', 'b' all equal .* Give model="):
        ours.from_optimizer(torch.optim.Adam(peers.as_tensors(torch, params).values()), params)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Adafactor", {"lr": 0.3, "weight_decay": 0.1}),
        ("Rprop", {}),
        ("ASGD", {"lambd": 0.5, "t0": 5}),
        ("SparseAdam", {"lr": 0.1, "eps": 0.01, "maximize": True}),
    ],
    ids=peers.label,
)
def test_a_whole_run_and_there_and_back_with_rows_that_have_no_gradient(torch, name, settings):
    shapes = {"bias": (3,), "kernel": (4, 3), "stack": (2, 3, 3)}
    if name == "SparseAdam":
        del shapes["stack"]
    rng = np.random.default_rng(0)
    origin = {key: rng.normal(size=shape) for key, shape in shapes.items()}
    gradients = random_gradients(origin, 1)
    for stacked in gradients.values():
        stacked[rng.random(stacked.shape[:2]) < 0.4] = 0
    # The leaves of all but SparseAdam are transposed.
    layout = (lambda x: x) if name == "SparseAdam" else (lambda x: x.swapaxes(-1, -2))
    mapping = {key: (key, layout) for key in shapes if key != "bias"}

    def turned(tree):
        return {key: layout(np.asarray(x)) if key in mapping else x for key, x in tree.items()}

    def run(optimizer, tensors):
        for index in range(10):
            for key, tensor in tensors.items():
                grad = tensor.new_tensor(gradients[key][index])
                tensor.grad = grad.to_sparse(1) if name == "SparseAdam" else grad
            with torch.sparse.check_sparse_tensor_invariants():
                optimizer.step()
        return peers.as_arrays(tensors)

    tensors = peers.as_tensors(torch, origin)
    optimizer = getattr(torch.optim, name)(tensors.items(), **settings)
    half = run(optimizer, tensors)
    peers.assert_follows(
        peers.follow(getattr(ours, name)(**settings), origin, gradients)[0], half, origin
    )

    tx, state = ours.from_optimizer(optimizer, turned(half), mapping=mapping)
    from_disk = ours.from_state_dict(reloaded(torch, optimizer), turned(half), mapping=mapping)
    assert from_disk[0] == tx
    jax.tree.map(np.testing.assert_array_equal, from_disk[1], state)
    params, state = peers.follow(tx, turned(half), turned(gradients), state)
    theirs = run(optimizer, tensors)
    peers.assert_follows(turned(params), theirs, half)
    if name == "ASGD":
        average = {key: optimizer.state[x]["ax"].numpy() for key, x in tensors.items()}
        peers.assert_follows(turned(eval_params(state, params)), average, origin)

    others = peers.as_tensors(torch, theirs)
    again = getattr(torch.optim, name)(others.items(), **settings)
    ours.to_optimizer(again, params, state, mapping=mapping)
    peers.assert_follows(run(again, others), run(optimizer, tensors), theirs)


@pytest.mark.parametrize(
    ("shape", "mapping", "message"),
    [
        ((4, 3, 2, 2), {"a": ("w", presets.kernel)}, "last two axes of 'w'"),
        ((4, 3), {"a": ("w", lambda x: x[:2]), "b": ("w", lambda x: x[2:])}, "'w' as a whole"),
    ],
)
def test_adafactor_refuses_a_layout_that_would_change_its_steps(torch, shape, mapping, message):
    tensors = peers.as_tensors(torch, {"w": np.ones(shape)})
    optimizer = torch.optim.Adafactor(tensors.items())
    weight = peers.follow_torch(optimizer, tensors, random_gradients(tensors, 0, 1))["w"]
    params = {name: layout(weight) for name, (_, layout) in mapping.items()}
    with pytest.raises(ValueError, match=message):
        ours.from_optimizer(optimizer, params, mapping=mapping)
