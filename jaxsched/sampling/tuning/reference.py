"""The converged trajectory that a plan is fitted to, and a first choice of levels on it."""

import math

import numpy as np
from jax import Array

from jaxsched._arrays import Values, portable
from jaxsched.level import NoiseLevel
from jaxsched.sampling import grids, solvers
from jaxsched.sampling.tuning.probe import Probe
from jaxsched.schedules.base import Schedule

# Below this sigma / alpha the estimate of x0 no longer changes.
_LEAST_RATIO = 2e-3
# How far along the trajectory to look for sensitive directions, and the growth of all others.
_AHEAD = (0.08, 0.16, 0.28)
_PLAIN_GROWTH = 0.2


@portable
def levels_at(schedule: Schedule, places: Values) -> NoiseLevel:
    """Levels by their place on the trajectory, from 0 at the noisiest to 1.

    Places are near even in the angle ``atan(sqrt(sigma / alpha))``. That is even in log SNR
    where the sample takes shape, and still reaches zero SNR. They are closer at the start, where
    errors grow most.
    """
    ends: Values = schedule.at(np.array([schedule.last_time, 0.0]))
    first, last = np.arctan2(np.sqrt(np.maximum(ends.sigma, _LEAST_RATIO)), np.sqrt(ends.alpha))
    places = np.clip(places, 0, 1)
    angle = first + (last - first) * places * (1 + 0.6 * places) / 1.6
    return schedule.at(schedule.nearest_time(-4 * np.log(np.tan(angle))))


@portable
def _grid(schedule: Schedule, places: Values) -> NoiseLevel:
    return grids.ending(levels_at(schedule, places), grids.clean_level(schedule))


class Reference:
    """A run of many small steps.

    Attributes:
        plan: The plan that made it.
        sample: Where it ends.
        end: The sketch of that.
        scale: A middling scale of the data: the geometric mean of one coordinate's, and of the
            ``sigma / alpha`` at which half of the sample is decided.
    """

    def __init__(self, probe: Probe, schedule: Schedule, steps: int) -> None:
        self.schedule, self._places = schedule, np.linspace(0, 1, steps)
        self.plan = solvers.unipc(_grid(schedule, self._places), 3)
        record = []
        self.sample: Array = probe.run(self.plan, record)
        self.end = probe.sketch(self.sample)
        if not np.isfinite(self.end).all():
            raise ValueError(
                "The denoiser gave NaN or infinity on this schedule, so there is nothing to fit. "
                "Check that it is the schedule that the network was trained on."
            )
        self._alpha, self._sigma = self._mix(self._places)
        self._states = [x / s for (x, _), s in zip(record, self.spread(self._places), strict=True)]
        self._estimates, self._sampled = [x0 for _, x0 in record], probe.sampled

        # The search for levels needs only inner products, so it works in a small basis.
        vectors = [*(x for x, _ in record), *self._estimates, self.end]
        vectors = np.reshape(vectors, (len(vectors), -1))
        sizes, basis = np.linalg.eigh(vectors @ vectors.T)
        self._compact = basis * np.sqrt(np.maximum(sizes, 0))
        undecided = np.sum((self._compact[steps:-1] - self._compact[-1]) ** 2, axis=1)
        # The first estimates of a noise-predicting network can be worse than none at all.
        whole = min(undecided[0], np.sum(self._compact[-1] ** 2))
        half = max(1, np.argmax(undecided <= whole / 2))
        self.scale = np.sqrt(self._sigma[half] / self._alpha[half] * self.end.std()) + 1e-12

    def state(self, place: float) -> np.ndarray:
        """The sketch of x at a place, by cubic interpolation."""
        position = np.clip(place, 0, 1) * (len(self._states) - 1)
        low = int(np.clip(position - 1, 0, len(self._states) - 4))
        near = range(low, low + 4)
        shares = (math.prod((position - j) / (i - j) for j in near if j != i) for i in near)
        return self.spread(place) * sum(
            w * self._states[i] for w, i in zip(shares, near, strict=True)
        )

    def spread(self, places: Values) -> Values:
        """The size of x at these places, for data of unit variance."""
        return np.hypot(*self._mix(places))

    def growth(self, places: Values, scale: Values) -> Values:
        """How much an error in x grows by the end, along a direction of this scale in the data."""
        alpha, sigma = self._mix(places)
        return scale / np.hypot(alpha * scale, sigma)

    def sensitive(self, place: float) -> np.ndarray:
        """The directions in which an error in x matters most, as rows weighted by how much more.

        They are those in which the estimates are about to change. Most of x is noise that the
        network will remove anyway, and would otherwise rule a least-squares fit.
        """
        last = len(self._estimates) - 1
        now, *later = (self._estimates[round(min(place + d, 1) * last)] for d in (0, *_AHEAD))
        changes = np.concatenate([estimate - now for estimate in later])
        _, sizes, directions = np.linalg.svd(changes, full_matrices=False)
        growth = self.growth(place, sizes / np.sqrt(len(changes) * self._sampled))
        return directions * np.sqrt(np.maximum((growth / _PLAIN_GROWTH) ** 2 - 1, 0))[:, None]

    def choose(self, count: int, scale: float, skip: float) -> np.ndarray:
        """Places from whose estimates each next state, and the end, follow most closely.

        Args:
            count: How many.
            scale: The scale of the data by which to judge the growth of errors.
            skip: The least first place, in units of one step. The starting noise, rescaled, is
                nearly the state a little further on, where a call tells more.
        """
        steps = len(self._places)
        states, estimates, end = self._compact[:steps], self._compact[steps:-1], self._compact[-1:]
        growth = self.growth(self._places, scale)
        first = min(round(skip * steps / count), steps - count)

        def cost(chosen: np.ndarray) -> float:
            if chosen[0] < first or chosen[-1] >= steps or np.any(np.diff(chosen) < 1):
                return math.inf
            columns = np.vstack([states[:1], estimates[chosen], states[chosen], end]).T
            # Row k of the triangle is what the first k + 1 columns add to the span.
            triangle = np.asarray(np.linalg.qr(columns, mode="r"))[:, count + 1 :]
            missed = np.sum(np.tril(triangle, -1) ** 2, axis=0)
            return missed @ np.append(growth[chosen], 1.0) ** 2

        index = np.arange(count)
        spans = [
            (i, j)
            for i in range(count)
            for j in range(i, count)
            if j - i < 3 or i == 0 or j == count - 1
        ]
        moves = [sign * ((index >= i) & (index <= j)) for i, j in spans for sign in (-1, 1)]
        chosen = first + index * (steps - first) // count
        chosen, best, improved = chosen, math.inf, True
        while improved:
            improved = False
            for move in [0 * index, *moves]:
                if (trial := cost(chosen + move)) < best * (1 - 1e-6):
                    chosen, best, improved = chosen + move, trial, True
        return self._places[chosen]

    def _mix(self, places: Values) -> tuple[Values, Values]:
        level = levels_at(self.schedule, np.asarray(places, np.float64))
        return np.asarray(level.alpha, np.float64), np.asarray(level.sigma, np.float64)
