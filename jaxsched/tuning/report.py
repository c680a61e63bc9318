"""Keeping the best plan so far, and saying how good it is."""

from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxsched.sampling.plan import Plan
from jaxsched.tuning.network import rms
from jaxsched.tuning.teacher import Teacher


class TuneReport(NamedTuple):
    """How a fit went. Errors are RMS distances to the converged sample, on held-out examples.

    Attributes:
        error: That of the plan returned. It is never above ``stock_error``.
        stock_error: That of the best stock set-up.
        stock: Which one that was.
        fitted: False if no fit beat it, and it was returned.
        network_calls: The evaluations of the batch that it all took, backpropagation apart.
        interval: Where the error on other noise is likely to lie. A few examples tell little
            about the rare samples that fall to another mode, so its upper end is far off.
        teacher_error: An estimate of the converged sample's own error.
        interrupted: Whether the fit was cut short.
    """

    error: float
    stock_error: float
    stock: str
    fitted: bool
    network_calls: int
    interval: tuple[float, float]
    teacher_error: float
    interrupted: bool


class Best:
    """The best stock plan, until a fit beats it on the held-out examples."""

    def __init__(self, teacher: Teacher, stock: dict[str, Plan], samples: dict[str, Any]) -> None:
        self._teacher, self._held_out = teacher, ~teacher.network.fitted
        errors = {name: rms(sample - teacher.end) for name, sample in samples.items()}
        self._stock = min(errors, key=lambda name: rms(errors[name][self._held_out]))
        self._stock_errors = errors[self._stock]
        self.stock_error = float(rms(self._stock_errors[self._held_out]))
        self.plan, self._errors = stock[self._stock], self._stock_errors

    def offer(self, plan: Plan, errors: np.ndarray) -> bool:
        """Keep a plan, given each example's error, if its lead exceeds the teacher's error."""
        wins = rms(errors[self._held_out]) + self._teacher.error < self.stock_error
        if wins:
            self.plan, self._errors = plan, errors
        return bool(wins)

    def report(self, interrupted: bool) -> TuneReport:
        """Describe the plan that is kept."""
        teacher, errors, held_out = self._teacher, self._errors, self._errors[self._held_out]
        error, fitted = float(rms(held_out)), errors is not self._stock_errors
        # Student's interval for the log of the RMS, with the scatter of all the examples.
        scatter = np.std(errors**2, ddof=1) / (2 * np.mean(errors**2) + 1e-300)
        quantile = scipy.special.stdtrit(len(errors) - 1, 0.975)
        factor = np.exp(quantile * scatter / np.sqrt(len(held_out)))
        # By the rule of three, up to 3 / n of all examples may do what none of n did. They are
        # taken to be as far off as the worst that any plan here had.
        unseen = max(errors.max(), self._stock_errors.max()) * np.sqrt(3 / (len(errors) + 3))
        low, high = error / factor - teacher.error, np.hypot(error * factor, unseen) + teacher.error
        counts = self.stock_error, self._stock, fitted, teacher.network.calls
        return TuneReport(
            error, *counts, (max(float(low), 0), float(high)), teacher.error, interrupted
        )
