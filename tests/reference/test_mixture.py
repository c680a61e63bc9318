import jax
import numpy as np
import pytest
from scipy import stats

import jaxsched as js
from tests.common import mixture, normal


def test_density_score_and_denoiser_agree(dtype):
    data, x, level = mixture(), normal(0, 5, 2), js.continuous.flow().at(0.3)
    density = sum(
        w * stats.norm.pdf(x, 0.7 * np.array(m), np.hypot(0.7 * s, 0.3)).prod(1)
        for w, m, s in [(0.4, [-1, 0.5], 0.4), (0.6, [1.5, -0.5], 0.6)]
    )
    np.testing.assert_allclose(data.log_prob(x, level), np.log(density), rtol=1e-5)
    score = jax.grad(lambda x: data.log_prob(x, level).sum())(x)
    np.testing.assert_allclose(data.score(x, level), score, atol=1e-5)
    np.testing.assert_allclose(data.denoise(x, level), (x + 0.09 * score) / 0.7, atol=1e-5)


def test_the_ends_and_the_moments(dtype):
    data, x, flow = mixture(), normal(0, 5, 2), js.continuous.flow()
    np.testing.assert_allclose(data.denoise(x, flow.at(0.0)), x, atol=1e-6)
    np.testing.assert_allclose(data.denoise(x, flow.at(1.0)), [[0.5, -0.1]] * 5, atol=1e-6)
    samples = data.sample(jax.random.key(0), 50000)
    np.testing.assert_allclose(
        [samples.mean(0), samples.var(0)], [data.mean, data.variance], atol=0.02
    )


def test_bad_input():
    with pytest.raises(ValueError, match=r"weights\[1\] is 0"):
        js.reference.GaussianMixture.create(np.zeros((2, 1)), weights=np.array([1, 0]))
    with pytest.raises(ValueError, match=r"x has shape \(5, 3\)"):
        mixture().denoise(normal(0, 5, 3), js.continuous.flow().at(0.5))
