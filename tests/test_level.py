import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsched as js


def test_snr_at_both_ends(dtype):
    level = js.continuous.flow().at([0.0, 0.2, 1.0])
    np.testing.assert_allclose(level.snr, [np.inf, 16, 0], rtol=1e-6)
    np.testing.assert_allclose(level.log_snr, [np.inf, np.log(16), -np.inf], rtol=1e-6)


def test_a_level_indexes_like_an_array_but_never_clamps():
    level = js.continuous.flow().at([0.25, 0.5])
    assert (len(level), level[-1].t, level[::-1].t.tolist()) == (2, 0.5, [0.5, 0.25])
    assert jax.jit(lambda levels: [one.t for one in levels])(level) == [0.25, 0.5]
    assert np.isnan(jax.jit(lambda i: level[i].alpha)(2))
    with pytest.raises(IndexError):
        jax.jit(lambda levels: levels[2])(level)
    with pytest.raises(TypeError, match="no length"):
        len(level[0])


def test_a_list_of_arrays_is_checked_like_any_concrete_value():
    with pytest.raises(ValueError, match=r"t\[1\] is 2"):
        js.continuous.flow().at([jnp.array(0.5), jnp.array(2.0)])
