"""Each stage of the fit earns its place: without it, the error is clearly higher."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsched as js
from jaxsched.tuning import choice, search, settings
from tests.common import SCHEDULES, mixture, normal
from tests.tuning.models import guided, measure, rms, tune


@pytest.fixture(scope="module")
def problem():
    denoise, schedule = guided(), SCHEDULES["plain"]()
    error = measure(denoise, schedule, 16, 256)

    def fit(**options):
        return tune(denoise, schedule, 3, normal(0, 16, 256), **({"max_calls": 150} | options))[0]

    return fit, error, error(fit())


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (choice, "candidates", lambda *args: [choice.spaced(*args, np.zeros(1))]),
        (search, "columns", list),
        (settings, "HISTORY", 1),
    ],
    ids=["choice of levels", "Levenberg-Marquardt", "history"],
)
def test_a_stage_of_the_default_fit(problem, module, name, value, monkeypatch):
    fit, error, whole = problem
    monkeypatch.setattr(module, name, value)
    assert error(fit()) > 1.3 * whole


def test_the_free_first_step(problem, monkeypatch):
    """It is worth half a step, which counts most where there are fewest."""
    _, error, _ = problem
    arguments = guided(), SCHEDULES["plain"](), 2, normal(0, 16, 256)
    monkeypatch.setattr(search, "columns", list)  # It would move the first level too.
    whole = error(tune(*arguments)[0])
    monkeypatch.setattr(settings, "FIRST_STEP", 0.0)
    assert error(tune(*arguments)[0]) > 1.3 * whole


def test_least_squares_alone_beats_the_stock_solvers(monkeypatch):
    monkeypatch.setattr(search, "columns", list)
    report = tune(guided(), SCHEDULES["plain"](), 5, normal(0, 16, 256))[1]
    assert report.error < report.stock_error / 2


def test_the_teacher_is_lengthened_until_it_has_converged():
    """The estimate ripples with the level, which 24 steps do not resolve."""

    def denoise(x, level):
        return level.alpha * x / (level.alpha**2 + level.sigma**2) + 0.3 * jnp.sin(60 * level.t)

    flow = js.continuous.flow()
    with pytest.raises(ValueError, match="too few for the teacher"):
        tune(denoise, flow, 8, normal(0, 8, 16), max_calls=70)
    plan, report = tune(denoise, flow, 8, normal(0, 8, 16), max_calls=140)
    assert report.teacher_error < report.stock_error / 4
    assert measure(denoise, flow, 8, 16)(plan) < report.stock_error


def test_gradient_steps_lower_the_error(problem, x64):
    fit, error, _ = problem
    plain, refined = (fit(max_calls=60, gradient_steps=steps) for steps in (0, 100))
    assert refined.weights.dtype == "float64"
    assert error(refined) < 0.7 * error(plain)
    assert np.abs(refined.levels.t - plain.levels.t).max() > 1


def test_the_fisher_matrix_preconditions_the_steps(problem, monkeypatch):
    fit, error, _ = problem
    whole = error(fit(max_calls=60, gradient_steps=40))
    monkeypatch.setattr(settings, "FISHER_DAMPING", 1.0)
    assert error(fit(max_calls=60, gradient_steps=40)) > 1.1 * whole


def test_gradient_steps_follow_the_users_loss(problem):
    """This one asks for samples 3% larger than the teacher's, which the RMS never would."""
    fit, _, _ = problem
    larger = fit(gradient_steps=60, loss=lambda x, target: jnp.mean((x - 1.03 * target) ** 2))
    sizes = [rms(js.sample(guided(), plan, normal(1, 16, 256))) for plan in (larger, fit())]
    assert sizes[0] / sizes[1] == pytest.approx(1.03, abs=0.005)


def test_gradient_steps_that_do_harm_are_dropped(problem):
    fit, error, whole = problem
    wrong = jax.custom_vjp(lambda x: x)
    wrong.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))
    plan = fit(gradient_steps=10, loss=lambda x, target: jnp.mean((wrong(x) - target) ** 2))
    assert error(plan) == pytest.approx(whole)


def test_the_trust_region_keeps_a_plan_usable_in_half_precision():
    denoise, noise = mixture().denoise, normal(0, 16, 2)
    plan, report = tune(denoise, js.continuous.flow(3.0), 4, noise, max_calls=120)

    def rounded(x, level):
        return denoise(x, level).astype("bfloat16").astype(x.dtype)

    assert rms(js.sample(rounded, plan, noise) - js.sample(denoise, plan, noise)) < report.error
