"""Fit a plan to the user's own network."""

from typing import Literal, NamedTuple, overload

import jax
import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxsched._checks import data, size
from jaxsched.sampling import grids, solvers
from jaxsched.sampling.loop import Denoise
from jaxsched.sampling.plan import Plan
from jaxsched.sampling.tuning.choice import choose
from jaxsched.sampling.tuning.probe import Probe
from jaxsched.sampling.tuning.reference import Reference
from jaxsched.sampling.tuning.refine import refine, score
from jaxsched.sampling.tuning.rollout import Rollout, as_plan, plain_knobs, roll_out
from jaxsched.schedules.base import Schedule, check_schedule
from jaxsched.schedules.state import ScheduleState

MAX_CALLS = 100
"""The longest plan that can be fitted."""

# Refining holds the estimates of two runs, which a longer plan has too many of.
_MAX_REFINED = 16
# The arguments of `choose` to try, the likeliest first.
_CHOICES = (
    (0.8, 0.5, 0.3),
    (0.6, 0.5, 0.0),
    (1.5, 0.5, 0.3),
    (0.3, 0.5, 0.0),
    (1.5, 1.0, 0.3),
    (0.8, 1.0, 0.0),
)


class TuneReport(NamedTuple):
    """How a fit went. Errors are RMS distances to the converged sample, on held-out examples.

    Attributes:
        error: That of the plan returned. It is never above ``stock_error``.
        stock_error: That of the best stock set-up.
        stock: Which one that was.
        fitted: False if the fit lost to it, and it was returned.
        network_calls: How many calls on the batch it all took.
    """

    error: float
    stock_error: float
    stock: str
    fitted: bool
    network_calls: int


@overload
def tune(
    denoiser: Denoise,
    schedule: Schedule,
    num_calls: int,
    noise: ArrayLike,
    *,
    max_calls: int | None = None,
    progress: bool = True,
    report: Literal[False] = False,
) -> Plan: ...
@overload
def tune(
    denoiser: Denoise,
    schedule: Schedule,
    num_calls: int,
    noise: ArrayLike,
    *,
    max_calls: int | None = None,
    progress: bool = True,
    report: Literal[True],
) -> tuple[Plan, TuneReport]: ...
def tune(
    denoiser: Denoise,
    schedule: Schedule,
    num_calls: int,
    noise: ArrayLike,
    *,
    max_calls: int | None = None,
    progress: bool = True,
    report: bool = False,
) -> Plan | tuple[Plan, TuneReport]:
    """Fit a deterministic plan whose samples lie as near as can be to the converged ones.

    It needs no data and no gradient. It always calls the denoiser on the whole batch, and keeps
    every fourth example out of the fit. If a stock set-up does better on those, it returns that.

    Args:
        denoiser: Any callable ``(x, level) -> x0``, with the guidance that you will sample with.
        schedule: The schedule that the network was trained on.
        num_calls: The length of the plan.
        noise: A batch of unit normal noise. 16 images will do and 64 do better; data of few
            dimensions needs hundreds of examples.
        max_calls: The most network calls to spend. The default is 300, or 12 for each call of
            a plan longer than 25.
        progress: Draw a bar on standard error.
        report: Also return a :class:`TuneReport`.

    Example:
        >>> data = js.reference.GaussianMixture.create(jnp.array([[-1.0] * 8, [1.0] * 8]), 0.5)
        >>> noise = jax.random.normal(jax.random.key(0), (64, 8))
        >>> js.tune(data.denoise, js.continuous.flow(), 5, noise, progress=False).num_calls
        5
    """
    check_schedule(schedule)
    count, batch = size("num_calls", num_calls, 1, MAX_CALLS), data("noise", noise)
    if any(isinstance(x, Tracer) for x in jax.tree.leaves((batch, schedule, denoiser))):
        raise TypeError("tune cannot be traced. Call it once outside jit, and keep the plan.")
    if batch.ndim == 0 or len(batch) < 2 or batch.size == 0:
        raise ValueError(
            f"noise has shape {batch.shape}, but tune needs at least 2 examples: some to fit on "
            "and some to check on. Pass about 16."
        )
    stock = _stock(schedule, count)
    needed = (len(stock) + 1) * count + max(16, 2 * count)
    budget = (
        max(300, 12 * count) if max_calls is None else size("max_calls", max_calls, needed, 10**5)
    )

    probe = Probe(denoiser, batch, budget, progress)
    steps = min(
        max(budget // 6, 4 * count, 16), budget - (len(stock) + 1) * count, max(128, 2 * count)
    )
    reference = Reference(probe, schedule, steps)
    errors = {
        name: probe.held_out_error(probe.run(plan), reference.sample)
        for name, plan in stock.items()
    }
    name = min(errors, key=errors.__getitem__)
    with np.errstate(over="ignore", invalid="ignore"):  # A trial may diverge. It is then dropped.
        best = _fit(probe, reference, count)
    error = probe.held_out_error(best.sample, reference.sample)
    probe.finish()

    fitted = error < errors[name]
    plan = as_plan(reference, best) if fitted else stock[name]
    outcome = TuneReport(min(error, errors[name]), errors[name], name, fitted, probe.calls)
    return (plan, outcome) if report else plan


def _stock(schedule: Schedule, count: int) -> dict[str, Plan]:
    plans = {"DPM-Solver++ 2M, Karras": solvers.dpmpp(grids.karras(schedule, count))}
    if not isinstance(schedule, ScheduleState) or count <= schedule.num_steps:
        grid = grids.trailing(schedule, count)
        plans["UniPC 2, trailing"] = solvers.unipc(grid, 2, taper=2)
        plans["DPM-Solver++ 2M, trailing"] = solvers.dpmpp(grid)
    return plans


def _fit(probe: Probe, reference: Reference, count: int) -> Rollout:
    keep = count <= _MAX_REFINED
    # A short plan is cheap to try, and depends most on its levels.
    tries = min(probe.left // count, max(2, 30 // count))
    choices = (choose(reference, count, *choice) for choice in _CHOICES[:tries])
    runs = (roll_out(probe, reference, plain_knobs(places), keep=keep) for places in choices)
    return refine(probe, reference, min(runs, key=score)) if keep else min(runs, key=score)
