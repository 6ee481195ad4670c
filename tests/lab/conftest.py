import jax
import matplotlib.pyplot as plt
import pytest
from typer.testing import CliRunner

plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture
def compilations():
    """A list that grows by one entry whenever XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `jaxopt-lessons` with the given arguments in an empty folder."""
    from jaxopt_lessons.cli import app

    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(app, list(words), catch_exceptions=False)
