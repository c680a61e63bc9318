"""Compare with the outputs of diffusers that record.py stored."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsched as js
from tests.interop import cases

CASES = cases.own_cases() | cases.shared_cases()


@functools.cache
def recording():
    with np.load(cases.RECORDING) as file:
        return dict(zip(file["names"], np.split(file["values"], file["ends"][:-1]), strict=True))


def network(x, t):
    return cases.network(jnp, x, t)


@jax.jit
def call(denoiser, x, level):
    diffusion = denoiser.diffusion
    return denoiser(x, level), diffusion.network_input(x, level), diffusion.network_time(level)


def run(config, plan):
    """Step through a plan with the recorded noise: its times, later inputs and final sample."""
    denoiser, noises = config.denoiser(network), cases.noises(plan.num_calls)
    rows, x = jax.device_get(plan), noises[0] * np.asarray(plan.noise_scale)
    times, samples, memory = [], [], [0 * x] * plan.weights.shape[1]
    for i in range(plan.num_calls):
        level = jax.tree.map(lambda column, i=i: column[i], rows.levels)
        x0, inputs, t = jax.device_get(call(denoiser, x, level))
        times.append(t)
        samples.append(inputs)
        terms = [x, x0, *memory]
        memory = [rows.store[i, 0] * x + rows.store[i, 1] * x0, *memory]
        x = sum(w * term for w, term in zip(rows.weights[i], terms, strict=False))
        x = x + rows.noise[i] * noises[i + 1] if plan.stochastic else x
    return np.array(times), np.stack([*samples[1:], x])


def relative_rms(ours, theirs):
    return np.sqrt(np.mean((ours - theirs) ** 2) / np.mean(theirs**2))


def strides_elsewhere(config, plan):
    """Whether diffusers' fixed stride leaves the grid, so that it steps to another level."""
    if not any(name in config.class_name for name in ("DDIM", "PNDM")):
        return False
    t = np.unique(plan.levels.t)
    stride = config.options["num_train_timesteps"] // len(t)
    return np.any(np.diff(t) != stride) or t[0] - stride >= 0


def with_stand_in(config, n):
    """The config's plan, started from an alpha_bar of 2**-24 if its class puts that for 0."""

    def solver(grid):
        if "Euler" in config.class_name or "Multistep" in config.class_name:
            grid = grid.replace(alpha=np.append(2.0**-12, grid.alpha[1:]))
        return config._class().solver(config._options, grid, n)

    return config.plan(n, solver=solver)


def compare(config, plan, recorded):
    times, samples = run(config, plan)
    assert np.isfinite(samples).all()
    if not np.isfinite(recorded).all():
        return
    their_times, theirs = recorded[: len(times)], recorded[len(times) :].reshape(-1, *cases.SHAPE)
    np.testing.assert_allclose(times, their_times, rtol=1e-5, atol=5e-3)
    if not strides_elsewhere(config, plan):
        # Under fixed noise, each step agrees only if its mean and its variance both do.
        for ours, other in zip(samples[-len(theirs) :], theirs, strict=True):
            assert relative_rms(ours, other) < 1e-3


@pytest.mark.parametrize("name", CASES)
def test_plans_agree(name):
    config = js.from_diffusers(CASES[name])
    for n in cases.STEP_COUNTS:
        plan = config.plan(n, **cases.plan_options(CASES[name]))
        if (
            CASES[name].get("rescale_betas_zero_snr")
            and plan.levels.t[0] == config.schedule.last_time
        ):
            assert plan.levels.alpha[0] == 0
            plan = with_stand_in(config, n)
        compare(config, plan, recording()[f"{name}/{n}"])


@pytest.mark.parametrize("name", cases.shared_cases() or list(CASES)[::20])
def test_the_loop_itself_agrees(name, dtype):
    config = js.from_diffusers(CASES[name])
    plan = config.plan(20, **cases.plan_options(CASES[name]))
    noise = cases.noises(0)[0].astype(dtype)
    ours = js.sample(config.denoiser(network), plan, noise, key=jax.random.key(0))
    assert np.isfinite(ours).all()
    if not plan.stochastic and not strides_elsewhere(config, plan):
        theirs = recording()[f"{name}/20"][-math.prod(cases.SHAPE) :].reshape(cases.SHAPE)
        assert relative_rms(np.asarray(ours), theirs) < 1e-3


@pytest.mark.parametrize("name", cases.GIVEN_SIGMAS)
def test_given_sigmas_agree(name):
    entries, arguments = cases.GIVEN_SIGMAS[name]
    config = js.from_diffusers(entries)
    assert np.isfinite(recording()[name]).all()
    compare(config, config.plan(**arguments), recording()[name])


def test_most_runs_are_really_compared():
    failed = [name for name, values in recording().items() if not np.isfinite(values).all()]
    assert len(failed) < 0.1 * len(recording())
