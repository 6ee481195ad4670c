"""The porting example, run small."""

import importlib

import jax


def test_the_port_follows_torch_and_the_obvious_ones_do_not(torch32, tmp_path, capsys):
    example = importlib.import_module("examples.port_from_torch")  # imports torch
    plot = tmp_path / "plot.png"
    with jax.numpy_dtype_promotion("standard"):  # optax's cosine schedule mixes dtypes
        example.main(["--epochs", "2", "--out", str(plot)])
    rows = capsys.readouterr().out.splitlines()[-4:-1]
    ours, *obvious = (float(row.split()[-1]) for row in rows)
    assert ours < 1e-4 < 0.01 < min(obvious)
    assert plot.stat().st_size > 0
