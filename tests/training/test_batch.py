import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsched as js
from tests.common import SCHEDULES, compiles, normal

KEY = jax.random.key(0)


@pytest.mark.parametrize("kind", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("shape", [(5,), (5, 5), (5, 2, 3, 4, 2)])
def test_data_keeps_its_shape_and_dtype(shape, kind, dtype):
    diffusion = js.Diffusion.create(SCHEDULES["zero_snr"]())
    batch = js.noisy_batch(KEY, diffusion, jnp.ones(shape, kind))
    assert (
        (batch.inputs.shape, batch.inputs.dtype)
        == (batch.target.shape, batch.target.dtype)
        == (shape, kind)
    )
    assert (batch.t.shape, batch.t.dtype) == ((5,), "float32")
    assert (
        js.loss(batch.inputs, batch, js.weights.min_snr(diffusion, batch.level)).dtype == "float32"
    )


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_target_leads_back_to_the_data(name, dtype):
    diffusion = js.Diffusion.create(SCHEDULES[name](), "edm" if name == "edm" else "v")
    x0 = normal(1, 64, 3)
    batch = js.noisy_batch(KEY, diffusion, x0, times=js.times.stratified)
    x = batch.inputs / diffusion.network_input(jnp.ones_like(x0), batch.level)

    def network(inputs, t):
        np.testing.assert_allclose(inputs, batch.inputs, atol=1e-5)
        np.testing.assert_allclose(t, batch.t, atol=1e-6)
        return batch.target

    np.testing.assert_allclose(js.denoiser(diffusion, network)(x, batch.level), x0, atol=1e-5)


def test_bfloat16_data_gets_noise_at_the_first_step():
    zeros = jnp.zeros(2, "bfloat16")
    noised = js.add_noise(js.discrete.scaled_linear().at(0), zeros, zeros + 1)
    np.testing.assert_allclose(noised.astype("float32"), 0.0291548, rtol=2**-8)
    diffusion = js.Diffusion.create(js.discrete.scaled_linear())
    assert js.noisy_batch(KEY, diffusion, zeros, t=[997, 999]).t.tolist() == [997, 999]


def test_loss_weights_and_masks():
    diffusion = js.Diffusion.create(js.continuous.linear(), "x0")
    batch = js.noisy_batch(KEY, diffusion, jnp.zeros((2, 2)), t=0.5)
    output = jnp.array([[1.0, 2.0], [3.0, 4.0]])
    assert js.loss(output, batch) == 7.5
    assert js.loss(output, batch, jnp.array([2.0, 0.0])) == 2.5
    assert js.loss(output, batch, jnp.array([[2.0], [0.0]])) == 2.5
    assert js.loss(output, batch, mask=jnp.array([False, True])) == 12.5
    assert js.loss(output, batch, mask=jnp.zeros((2, 2))) == 0
    holed, mask = output.at[:, 1].set(jnp.nan), jnp.array([[1, 0]])
    value, gradient = jax.value_and_grad(js.loss)(holed, batch, mask=mask)
    assert (value, gradient.tolist()) == (5, [[1, 0], [3, 0]])


def test_loss_sums_in_float32():
    diffusion = js.Diffusion.create(js.continuous.linear(), "x0")
    batch = js.noisy_batch(KEY, diffusion, jnp.zeros((4, 5000), "float16"))
    np.testing.assert_allclose(js.loss(batch.target + 300, batch), 90000, rtol=1e-5)


def test_a_second_eager_call_compiles_nothing():
    x0, other = normal(0, 4, 3), jax.random.key(1)

    def step(key, b):
        diffusion = js.Diffusion.create(js.scale_input(js.continuous.cosine(), b))
        batch = js.noisy_batch(key, diffusion, x0, times=js.times.logit_normal)
        return js.loss(x0, batch, js.weights.sigmoid(diffusion, batch.level))

    first = step(KEY, 0.5)
    with compiles() as events:
        second = step(other, 0.7)
    assert not events
    assert first != second


def test_bad_input():
    diffusion, x0 = js.Diffusion.create(js.discrete.linear()), jnp.zeros((4, 3))
    batch = js.noisy_batch(KEY, diffusion, x0)
    for call, message in [
        (lambda: js.noisy_batch(KEY, diffusion, x0.astype("uint8")), "uint8.*floating"),
        (lambda: js.noisy_batch(KEY, diffusion, 1.0), "first axis"),
        (lambda: js.noisy_batch(KEY, diffusion, x0, t=1000), "t is 1000"),
        (lambda: js.noisy_batch(KEY, diffusion, x0, t=[1, 2, 3]), r"\(3,\).*examples"),
        (lambda: js.add_noise(batch.level, x0, x0[:, :1]), r"noise has shape \(4, 1\)"),
        (lambda: js.add_noise(batch.level[:3], x0, x0), r"level has shape \(3,\)"),
        (lambda: js.loss(x0[:, :1], batch), r"output has shape \(4, 1\)"),
        (lambda: js.loss(x0, batch, jnp.ones(3)), "weights has shape"),
        (lambda: js.loss(x0, batch, mask=jnp.ones(3)), "mask has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("name", SCHEDULES)
def test_posterior_keeps_the_marginal_and_the_forward_covariance(name, dtype):
    schedule = SCHEDULES[name]()
    t = schedule.last_time * np.array([1.0, 0.7, 0.3, 0.3])
    level, to = schedule.at(t), schedule.at(t * np.array([0.9, 0.2, 1.0, 0.0]))
    ones, zeros = jnp.ones(4), jnp.zeros(4)
    (on_x, variance), (on_x0, _) = (
        js.posterior(level, to, ones, zeros),
        js.posterior(level, to, zeros, ones),
    )
    np.testing.assert_allclose(on_x * level.alpha + on_x0, to.alpha, rtol=1e-5)
    np.testing.assert_allclose((on_x * level.sigma) ** 2 + variance, to.sigma**2, rtol=1e-5)
    np.testing.assert_allclose(
        on_x * level.sigma**2, level.alpha / to.alpha * to.sigma**2, rtol=1e-5
    )
    with pytest.raises(ValueError, match="cleaner"):
        js.posterior(to, level, ones, ones)
