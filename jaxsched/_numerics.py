"""Small numerical tools, each guarded so that values and gradients stay finite at zero."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsched._arrays import Values, on_jax, xp

LOG_ZERO = -1e4
"""Stands for log(0) where an infinity would give NaN. Its exponential is exactly 0."""

_BLOCK = 32


def sqrt(x: Values) -> Values:
    """The square root, with value and gradient 0 from 0 down."""
    zero = x <= 0
    return xp.where(zero, 0.0, xp.sqrt(xp.where(zero, 1.0, x)))


def log(x: Values, at_zero: float = -np.inf) -> Values:
    """The logarithm, with a constant value from 0 down."""
    zero = x <= 0
    return xp.where(zero, at_zero, xp.log(xp.where(zero, 1.0, x)))


def log1m(x: Values) -> Values:
    """``log(1 - x)``, and ``LOG_ZERO`` from 1 up."""
    one = x >= 1
    x = xp.where(one, 0.0, x)
    result = xp.log1p(-x)
    if on_jax(x) and x.dtype == np.float64:  # XLA's float64 log1p loses 120 eps near -0.4.
        result = jnp.where(x > 0.25, jnp.log(1 - x), result)
    return xp.where(one, LOG_ZERO, result)


def divide(a: Values, b: Values, at_zero: Values) -> Values:
    """``a / b``, and ``at_zero`` where ``b`` is 0."""
    zero = b == 0
    return xp.where(zero, at_zero, a / xp.where(zero, 1.0, b))


def power(x: Values, exponent: Values) -> Values:
    """``x ** exponent`` for x >= 0, with its limit at 0."""
    zero = x == 0
    limit = xp.where(exponent > 0, 0.0, xp.where(exponent == 0, 1.0, np.inf))
    return xp.where(zero, limit, xp.where(zero, 1.0, x) ** exponent)


def softplus(x: Values) -> Values:
    """``log(1 + exp(x))``."""
    return xp.logaddexp(0.0, x)


def sigmoid(x: Values) -> Values:
    """The logistic function, accurate in both tails."""
    return xp.exp(-softplus(-x))


def cumsum(x: Values, *, reverse: bool = False) -> Values:
    """Running sums along the last axis, from its start or from its end."""
    if not on_jax(x):
        return x[..., ::-1].cumsum(-1)[..., ::-1] if reverse else x.cumsum(-1)
    # Products with a triangular matrix, block by block, are several times faster than XLA's own.
    *batch, count = x.shape
    blocks = -(-count // _BLOCK)
    x = jnp.pad(x, [(0, 0)] * len(batch) + [(0, blocks * _BLOCK - count)])
    ones = np.tri(_BLOCK, dtype=x.dtype)
    sums = jnp.matmul(
        x.reshape(-1, _BLOCK), ones if reverse else ones.T, precision=jax.lax.Precision.HIGHEST
    ).reshape(*batch, blocks, _BLOCK)
    if blocks > 1:
        totals = cumsum(sums[..., 0 if reverse else -1], reverse=reverse)
        sums += shifted(totals, -1 if reverse else 1, 0.0)[..., None]
    return sums.reshape(*batch, -1)[..., :count]


def shifted(x: Values, by: int, fill: float) -> Values:
    """``x`` moved ``by`` places towards the end of its last axis, with ``fill`` in the gap."""
    count = x.shape[-1]
    gap = np.full((*x.shape[:-1], min(abs(by), count)), fill, x.dtype)
    parts = [gap, x[..., : max(count - by, 0)]] if by >= 0 else [x[..., -by:], gap]
    return xp.concatenate(parts, axis=-1)
