import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxsched as js
from tests.common import compiles


@pytest.mark.parametrize(
    ("betas", "new_betas", "alpha_bars", "snr"),
    [
        (
            [0.1, 0.2, 0.3, 0.4],
            [0.1, 0.439235, 0.712845, 1],
            [0.9, 0.504688, 0.144924, 0],
            [9, 1.018931, 0.169486, 0],
        ),
        ([0.5, 0.5], [0.5, 1], [0.5, 0], [1, 0]),
        ([0.3, 0.6, 0.99], [0.3, 0.630773, 1], [0.7, 0.258459, 0], [2.333333, 0.348543, 0]),
    ],
)
def test_reference_values(betas, new_betas, alpha_bars, snr, dtype):
    state, arrays = js.rescale_zero_terminal_snr(betas), js.numpy.rescale_zero_terminal_snr(betas)
    for name, expected in {"betas": new_betas, "alpha_bars": alpha_bars, "snr": snr}.items():
        np.testing.assert_allclose(getattr(state, name), expected, atol=2e-6)
        np.testing.assert_allclose(arrays[name], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("build", "snr", "alpha"),
    [
        (js.discrete.linear, 4.035993e-5, 0.006353),
        (js.discrete.cosine, 2.428735e-9, 4.928220e-5),
        (js.discrete.scaled_linear, 0.004682, 0.068265),
    ],
)
def test_table_1_of_lin_et_al(build, snr, alpha, dtype):
    np.testing.assert_allclose([build().snr[-1], build().at(999).alpha], [snr, alpha], rtol=1e-4)


def test_the_ends(dtype):
    large = js.rescale_zero_terminal_snr(np.full(1000, 0.9))
    np.testing.assert_allclose(large.betas[-3:], [0.913623443, 0.942278461, 1], rtol=1e-6)
    tiny = js.rescale_zero_terminal_snr(np.full(5, 1e-17))
    np.testing.assert_allclose(tiny.alpha_bars, [1, 0.5625, 0.25, 0.0625, 0], rtol=1e-6)
    np.testing.assert_allclose(js.discrete.cosine(1000).alpha_bars[0], 0.999958716, atol=4e-8)
    assert js.discrete.cosine(1000, max_beta=1.0).snr[-1] == 0


def test_at_whole_times_reads_the_table(dtype):
    state = js.rescale_zero_terminal_snr(js.discrete.linear(12))
    for at in (state.at, jax.jit(state.at)):
        level = at(np.arange(12).reshape(3, 4))
        assert level.shape == (3, 4)
        assert level.t.dtype == level.alpha.dtype == dtype
        np.testing.assert_array_equal(level.alpha.ravel(), state.sqrt_alpha_bars)
        np.testing.assert_array_equal(level.sigma.ravel(), state.sigmas)
        np.testing.assert_allclose(level.log_snr.ravel(), state.log_snr, atol=1e-5)


@given(t=st.floats(0, 999))
def test_at_fractional_times_stays_on_the_circle_between_its_neighbours(t, dtype):
    state = js.rescale_zero_terminal_snr(js.discrete.scaled_linear())
    level, low, high = state.at(t), state.at(np.floor(t)), state.at(np.ceil(t))
    assert high.alpha <= level.alpha <= low.alpha * (1 + 1e-7)
    np.testing.assert_allclose(np.hypot(level.alpha, level.sigma), 1, rtol=1e-6)
    np.testing.assert_allclose(state.time_at(level.log_snr), t, atol=1e-3)


@pytest.mark.parametrize("t", [1000, -1, 999.5, np.nan])
def test_time_out_of_range(t):
    state = js.discrete.linear()
    with pytest.raises(ValueError, match=r"t is .*\[0, 999\]"):
        state.at(t)
    with pytest.raises(ValueError, match=r"t\[1\] is"):
        jax.jit(lambda s: s.at([0, t]))(state)
    level = jax.jit(state.at)(jnp.array([0, t]))
    assert np.isnan([level.alpha[1], level.sigma[1], level.snr[1]]).all()
    assert level.alpha[0] == state.at(0).alpha


@pytest.mark.parametrize(
    "build",
    [js.discrete.from_betas, js.rescale_zero_terminal_snr, js.numpy.rescale_zero_terminal_snr],
)
@pytest.mark.parametrize(
    ("betas", "message"),
    [
        ([0.1, 1.0526], r"betas\[1\] is 1.0526, but betas must lie in \(0, 1\)"),
        ([0.1, 1.0, 0.2], r"betas\[1\] is 1,"),
        ([0.0, 0.1], r"betas\[0\] is 0,"),
        ([0.1, -0.1], r"betas\[1\] is -0.1"),
        ([0.1, np.nan], r"betas\[1\] is nan"),
        ([[0.1, 0.2]], r"shape \(1, 2\).*vmap"),
        (0.1, r"shape \(\)"),
        ([0.1], "number of betas is 1.*at least 2"),
        ([], "number of betas is 0"),
        (["a", "b"], "real numbers"),
        ([0.1j, 0.2], "real numbers"),
        (np.broadcast_to(0.1, 10**9), "at most 10,000,000"),
    ],
)
def test_bad_betas(build, betas, message):
    with pytest.raises(ValueError, match=message):
        build(betas)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1,), "num_steps is 1"),
        ((10**12,), "at most 10,000,000"),
        ((10.5,), "whole number"),
        ((10, 0.0), "beta_start is 0"),
        ((10, 0.1, 2.0), r"beta_end is 2.*\(0, 1\]"),
        ((10, np.nan), "beta_start is nan"),
        ((10, [0.1, 0.2]), "vmap"),
    ],
)
def test_bad_arguments(arguments, message):
    for build in (js.discrete.linear, js.discrete.scaled_linear, js.discrete.sigmoid):
        with pytest.raises(ValueError, match=message):
            build(*arguments)


def test_traced_bad_values_give_nan():
    for state in (
        jax.jit(js.rescale_zero_terminal_snr)(jnp.array([0.1, 0.2, 1.5])),
        jax.jit(lambda end: js.rescale_zero_terminal_snr(js.discrete.linear(4, 0.1, end)))(-1.0),
    ):
        assert np.isnan([state.betas, state.alpha_bars, state.snr]).all()
    with pytest.raises(TypeError, match="static_argnames"):
        jax.jit(js.discrete.linear)(10)


def test_a_state_is_frozen_readable_and_fits_in_a_module():
    state = js.discrete.linear()
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.betas = state.betas
    assert repr(state).startswith("ScheduleState(betas=[0.0001 .. 0.02; 1000]")

    class Model(nnx.Module):
        def __init__(self):
            self.schedule = state

    assert nnx.jit(lambda model: model.schedule.at(5).alpha)(Model()) == state.at(5).alpha


def test_eager_calls_compile_nothing():
    with compiles() as events:
        state = js.shift_log_snr(js.rescale_zero_terminal_snr(js.discrete.cosine(123)), -1.0)
        state.at(np.arange(7)).log_snr.block_until_ready()
        js.solvers.unipc(js.grids.karras(state, 11), 3)
    assert not events
    with compiles() as events:
        jax.jit(lambda x: x + 1)(1.0)
    assert events
