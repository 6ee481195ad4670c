"""The examples that need no framework beside JAX."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxopt_lessons as jl
from examples import learn_learning_rate, own_rule, train_digits
from tests import support
from tests.examples.scripts import invoke, row

plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def test_every_optimizer_learns_the_digits_and_stays_near_optax():
    output = invoke(train_digits, "--epochs", 20).output
    assert jax.devices()[0].device_kind in output
    for name in ("momentum", "AdaGrad", "RMSProp", "AdaDelta", "Adam"):
        accuracy, _, distance, rounding_alone, _, _ = row(output, name)
        assert accuracy >= 97, name
        assert distance < 1e-3, name
        assert 0 < rounding_alone < 1e-3, name


def test_own_rule_follows_its_equations():
    gradients = np.random.default_rng(0).normal(size=(20, 3))
    mean = square = expected = 0
    for t, grad in enumerate(gradients, 1):
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        expected -= 0.1 * np.arctan2(mean / (1 - 0.9**t), np.sqrt(square / (1 - 0.999**t)))
    tx = jl.from_rule(own_rule.Atan2(0.1))
    for scale in (1, 1e-12):  # with no ε, the scale does not matter
        params, _ = support.run_steps(tx, jnp.zeros(3), jnp.asarray(scale * gradients))
        np.testing.assert_allclose(params, expected, rtol=1e-5)


def test_own_rule_finishes_the_race_and_keeps_an_earlier_plot(tmp_path):
    (tmp_path / "own_rule.png").write_text("mine")
    _, settle_step, last_loss = row(invoke(own_rule, "--steps", 150).output, "clipped atan2")
    assert settle_step < 150
    assert last_loss < 1e-3
    assert plt.imread("own_rule-2.png").std() > 0
    assert (tmp_path / "own_rule.png").read_text() == "mine"


def test_the_learned_rate_is_as_good_as_the_best_on_a_grid():
    output = invoke(learn_learning_rate, "--steps", 30, "--plot", "plots/rate.png").output
    (_, first), (rate, last) = row(output, "start"), row(output, "learned")
    best_rate, best = row(output, "best on a grid")
    assert last <= 1.01 * best < first / 2
    assert rate == pytest.approx(best_rate, rel=0.2)
    assert plt.imread("plots/rate.png").std() > 0


@pytest.mark.parametrize(
    ("script", "words", "status", "message"),
    [
        (train_digits, "--help", 0, "--epochs"),
        (own_rule, "--help", 0, "--steps"),
        (learn_learning_rate, "--help", 0, "--steps"),
        (train_digits, "--epochs 1", 2, "--epochs"),
        (train_digits, "--seed -1", 2, "--seed"),
        (own_rule, "--steps 0", 2, "--steps"),
        (own_rule, "--plot race.doc", 2, "format of race.doc"),
        (learn_learning_rate, "--rounds 0", 2, "--rounds"),
        (learn_learning_rate, "--plot rate", 2, "format of rate"),
    ],
)
def test_help_and_bad_input_start_no_work(script, words, status, message, tmp_path):
    result = invoke(script, *words.split())
    assert result.exit_code == status
    assert message in result.output
    assert not list(tmp_path.iterdir())
