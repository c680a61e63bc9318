"""Zero terminal SNR for NumPy arrays: float64 whatever the x64 flag says, and no compile."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxsched.schedules import zero_snr
from jaxsched.schedules.state import checked_betas

__all__ = ["rescale_zero_terminal_snr"]


def rescale_zero_terminal_snr(betas: ArrayLike) -> dict[str, NDArray[np.float64]]:
    """Rescale betas so that the last step is pure noise (Lin et al. 2023, arXiv 2305.08891).

    Args:
        betas: T values in (0, 1), of which the last may be 1. They are left unchanged.

    Returns:
        "betas", "alpha_bars" and "snr" after rescaling, each of shape (T,).

    Example:
        >>> js.numpy.rescale_zero_terminal_snr([0.5, 0.5])["alpha_bars"].tolist()
        [0.5, 0.0]
    """
    values = checked_betas(np.asarray(betas))
    with np.errstate(under="ignore"):
        values, alpha_bars, variance, _ = zero_snr.rescale(values, (1 - values).cumprod())
        return {"betas": values, "alpha_bars": alpha_bars, "snr": alpha_bars / variance}
