import runpy
from types import SimpleNamespace

import pytest


@pytest.mark.slow
def test_moving_sliders_changes_the_runs_and_compiles_nothing(compilations, pytestconfig):
    app = runpy.run_path(str(pytestconfig.rootpath / "examples" / "playground.py"))["app"]
    _, defined = app.run()

    def drawn(rate, condition, noise, shown_steps):
        class Sliders(dict):
            value = defined["sliders"].value | {"descent": {"learning_rate": rate}}

        values = {"problem_name": "quadratic", "chosen": ["descent"], "condition": condition}
        values |= {"noise": noise, "shown_steps": shown_steps}
        controls = {name: SimpleNamespace(value=value) for name, value in values.items()}
        _, moved = app.run(controls | {"sliders": Sliders(defined["sliders"].elements)})
        return moved["runs"]

    def last_point(*settings):
        return drawn(*settings)["descent"].path[-1]

    assert last_point(0.05, 10, 0, 10) == pytest.approx([-4 * 0.95**10, 0.5**10], rel=1e-4)
    assert compilations
    compilations.clear()
    assert last_point(0.1, 3, 0.01, 5) == pytest.approx([-4 * 0.9**5, 0.7**5], abs=0.01)
    assert not compilations
    # In five steps the loss only climbs from 13 to 289, but 0.25 is over the limit of 2/10.
    assert list(drawn(0.25, 10, 0, 5)) == ["descent (diverged)"]
