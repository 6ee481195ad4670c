import pytest

from jaxopt_lessons.lessons.exercises import EXERCISES, attempts

RIGHT = """
def sgd_momentum_step(param, grad, velocity, lr, momentum=0.9):
    v = momentum * velocity + grad
    return param - lr * v, v

def adagrad_step(param, grad, sum_of_squares, lr, eps=1e-8):
    total = sum_of_squares + grad**2
    return param - lr * grad / np.sqrt(total + eps), total

def rmsprop_step(param, grad, mean_square, lr, decay=0.9, eps=1e-8):
    mean = decay * mean_square + (1 - decay) * grad**2
    return param - lr * grad / np.sqrt(mean + eps), mean

def adadelta_step(param, grad, mean_square, mean_square_step, rho=0.95, eps=1e-6):
    e = rho * mean_square + (1 - rho) * grad**2
    delta = -grad * np.sqrt(mean_square_step + eps) / np.sqrt(e + eps)
    return param + delta, e, rho * mean_square_step + (1 - rho) * delta**2

def adam_step(param, grad, mean, mean_square, step, lr, b1=0.9, b2=0.999, eps=1e-8):
    m = b1 * mean + (1 - b1) * grad
    s = b2 * mean_square + (1 - b2) * grad**2
    m_hat, s_hat = m / (1 - b1**step), s / (1 - b2**step)
    return param - lr * m_hat / (np.sqrt(s_hat) + eps), m, s

def newton_schulz_step(x, a=3.4445, b=-4.775, c=2.0315):
    gram = x @ x.T
    return a * x + (b * gram + c * gram @ gram) @ x
"""
NUMPY = "import numpy as np" + RIGHT


@pytest.fixture
def check(command, tmp_path):
    def run(source, *names, encoding="utf-8"):
        (tmp_path / "my steps.py").write_bytes(source.encode(encoding))
        return command("check", "my steps.py", *names)

    return run


@pytest.mark.parametrize(
    "source",
    [
        NUMPY,
        "\ufeff" + NUMPY.replace("\n", "\r\n").replace("    ", "\t"),
        "import jax.numpy as np" + RIGHT.replace("param - lr * v,", "param.at[...].add(-lr * v),"),
    ],
    ids=["NumPy", "saved on Windows", "JAX"],
)
def test_right_solutions_pass(check, source):
    result = check(source)
    assert (result.exit_code, result.stdout.count(": right")) == (0, 6), result.output


@pytest.mark.parametrize(
    ("edits", "advice"),
    [
        ({"+ grad\n": "+ lr * grad\n", "lr * v,": "v,"}, "This is Sutskever's form"),
        ({"+ grad\n": "- lr * grad\n", "- lr * v,": "+ v,"}, "This is Sutskever's form"),
        ({"lr * v,": "lr * velocity,"}, "old velocity"),
        ({"return param - lr * v,": "param -= lr * v; return param,"}, "input param changed"),
        ({"v = momentum * velocity": "velocity *= momentum; v = velocity"}, "input velocity"),
        ({"total = sum_of_squares + grad**2": "grad **= 2; total = grad"}, "input grad changed"),
        ({"param - lr * v, v": "v, param - lr * v"}, "outputs are swapped"),
        ({"(param, grad, velocity": "(param, velocity, grad"}, "arguments are swapped"),
        ({"param - lr * v,": "param + lr * v,"}, "uphill"),
        ({"param - lr * v, v": "param - lr * v"}, "must return the tuple"),
        ({"momentum * velocity": "0.9 * velocity"}, "only at the usual settings"),
        ({"momentum=0.9": "momentum=0.5"}, "defaults"),
        ({"lr * v, v": "lr * v, v[:]"}, "shape is assumed"),
        ({"lr * v, v": "lr * v, v.reshape(-1, 1)"}, "shape is assumed"),
        ({"sum_of_squares + grad**2": "sum_of_squares + np.sum(grad**2)"}, "shape is assumed"),
        ({"sqrt(total + eps)": "add(np.sqrt(total), eps)"}, "eps is misplaced"),
        ({"sqrt(mean + eps)": "add(np.sqrt(mean), eps)"}, "eps is misplaced"),
        ({"sqrt(e + eps)": "add(np.sqrt(e), eps)"}, "eps is misplaced"),
        ({"mean_square_step + eps": "mean_square_step"}, "eps is missing from the top"),
        ({"(1 - decay) * ": ""}, "lacks the factor"),
        ({"m / (1 - b1**step), s / (1 - b2**step)": "m, s"}, "bias correction is missing"),
        ({"s / (1 - b2**step)": "s"}, "E is not corrected"),
        ({"**step": "**(step + 1)"}, "already starts at 1"),
        ({"**step": ""}, "lacks its power"),
        ({"eps), m, s": "eps), m_hat, s_hat"}, "return the plain ones"),
        ({"(np.sqrt(s_hat) + eps)": "np.sqrt(s_hat + eps)"}, "adds it after the square root"),
        ({"b1**step": "0.9**step"}, "only at the usual settings"),
        ({"mean_square, step, lr": "mean_square, lr, step"}, "arguments are swapped"),
        ({"gram @ gram": "gram**2"}, "A is squared entry by entry"),
        ({"x @ x.T": "x * x", " @ ": " * "}, "powers are taken entry by entry"),
        ({"x @ x.T": "x @ x"}, "transpose is missing"),
        ({"b * gram": "-b * gram"}, "b is negative already"),
        ({"    gram =": "    x = x / np.linalg.norm(x); gram ="}, "divided by its norm"),
        ({"a * x + (": "a * x + 0 * np.eye(len(x)) + ("}, "shape is assumed"),
        ({"    return a * x": "    a * x"}, "must return the array new_x"),
    ],
)
def test_a_mistake_is_named(check, edits, advice):
    source = NUMPY
    for old, new in edits.items():
        source = source.replace(old, new)
    result = check(source)
    assert (result.exit_code, result.stdout.count(": right")) == (1, 5), result.output
    assert advice in result.stdout.partition("Likely mistake")[2]


def test_the_first_step_that_differs_is_shown(check):
    output = check(NUMPY.replace("momentum * velocity", "momentum**2 * velocity")).stdout
    assert "First difference at step 2" in output
    assert "new_velocity: expected [0.95], got [0.905]" in output
    assert "Likely mistake" not in output


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef f(:", "syntax error in my steps.py, line 2"),
        ("import nupmy", "ModuleNotFoundError on line 1"),
        ("input()", "EOFError on line 1"),
        ("raise SystemExit(0)", "SystemExit on line 1"),
        ("def sgd_momentun_step(): ...", "Is sgd_momentun_step meant to be sgd_momentum_step("),
        (NUMPY.replace("lr * v,", "rate * v,"), "NameError on line 4"),
    ],
)
def test_broken_files_get_a_short_message(check, source, message):
    result = check(source)
    assert result.exit_code != 0
    assert message in result.output
    assert len(result.output.splitlines()) < 6 + len(EXERCISES)  # Each exercise has a line.


def test_a_neighbour_can_be_imported_late_and_an_exercise_named_by_its_function(check, tmp_path):
    (tmp_path / "my_late_helper.py").write_text("")
    source = NUMPY.replace("    v = ", "    import my_late_helper\n    v = ")
    result = check(source, "sgd_momentum_step")
    assert (result.exit_code, result.stdout) == (0, "sgd_momentum_step: right\n")


def test_a_dataclass_with_string_annotations_loads_and_no_bytecode_is_cached(check, tmp_path):
    source = "import dataclasses\n@dataclasses.dataclass\nclass Settings:\n    lr: 'float'\n"
    assert check(source + NUMPY).exit_code == 0
    assert not (tmp_path / "__pycache__").exists()


def test_utf_16_is_named(check):
    assert "save it as UTF-8" in check(NUMPY, encoding="utf-16").stderr


def test_an_endless_loop_is_stopped(check, monkeypatch):
    monkeypatch.setattr(attempts, "PATIENCE_SECONDS", 0.05)
    assert "endless loop" in check("while True: pass").stderr


def test_the_starter_is_solved_one_step_at_a_time_and_never_overwritten(command, check, tmp_path):
    assert command("starter").exit_code == 0
    blank = (tmp_path / "steps.py").read_text(encoding="utf-8")
    assert check(blank).exit_code == 1
    body = "return param - lr * (momentum * velocity + grad), momentum * velocity + grad"
    begun = blank.replace("raise NotImplementedError", body, 1)
    assert check(begun).exit_code == 0
    assert check(begun, "Momentum", "RMSProp").exit_code == 1

    (tmp_path / "steps.py").write_text("mine")
    assert command("starter").exit_code == 2
    assert (tmp_path / "steps.py").read_text() == "mine"
