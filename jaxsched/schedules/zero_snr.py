"""The rescaling of Lin et al. (2023), in a form without cancellation.

With ``a = sqrt(alpha_bar)`` and N the last step, the paper sets ``a' = (a - a_N) a_0 / (a_0 -
a_N)``. Typed so, it is 0/0 once ``a`` underflows or stays near 1. Here every difference of two
values of ``a`` is an ``expm1`` of the sum of the logarithms between them.
"""

import numpy as np

from jaxsched import _numerics as num
from jaxsched._arrays import Values, xp


def rescale(betas: Values, alpha_bars: Values) -> tuple[Values, Values, Values]:
    """The new betas, the factor ``a' / a`` and the new ``1 - alpha_bar``."""
    steps = 0.5 * num.log1m(betas[1:])
    # 1 - a_N / a_t, for t < N. Summing from the end keeps the small last entries exact.
    to_end = -xp.expm1(num.cumsum(steps, reverse=True))
    factor = xp.concatenate([to_end[1:], np.zeros(1, betas.dtype)]) / to_end[0]
    lost = xp.expm1(num.cumsum(steps)) / -to_end[0]  # 1 - a'_t / a'_0, for t > 0
    drop = xp.expm1(steps) / -to_end  # 1 - a'_t / a'_(t-1), for t > 0

    first = betas[:1]
    # Both products are flat at 1, so the last entry rounds to exactly 1.
    new_betas = xp.where(drop < 0.5, drop * (2 - drop), 1 - (1 - drop) ** 2)
    kept = alpha_bars[1:] * factor**2
    variance = xp.where(kept < 0.5, 1 - kept, first + (1 - first) * lost * (2 - lost))
    return (
        xp.concatenate([first, new_betas]),
        xp.concatenate([np.ones(1, betas.dtype), factor]),
        xp.concatenate([first, variance]),
    )
