"""Fit a plan to the user's own network."""

import os
import warnings
from collections.abc import Iterator
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxsched._support import trees
from jaxsched._support.checks import size, within
from jaxsched._support.progress import show_progress
from jaxsched._support.trees import Data
from jaxsched.denoising.network import Denoise, as_denoiser, refuse_raw_network
from jaxsched.sampling.plan import Plan
from jaxsched.schedules.base import Schedule, check_schedule
from jaxsched.tuning import arguments, settings
from jaxsched.tuning.gradient import Loss, distance, refine
from jaxsched.tuning.network import Network, rms
from jaxsched.tuning.report import Best, TuneReport
from jaxsched.tuning.search import search
from jaxsched.tuning.teacher import Teacher

MAX_CALLS = 100
"""The longest plan that can be fitted."""


@overload
def tune(
    denoiser: Denoise,
    schedule: Schedule,
    num_calls: int,
    noise: Any,
    *,
    report: Literal[False] = False,
    **options: Any,
) -> Plan: ...
@overload
def tune(
    denoiser: Denoise,
    schedule: Schedule,
    num_calls: int,
    noise: Any,
    *,
    report: Literal[True],
    **options: Any,
) -> tuple[Plan, TuneReport]: ...
def tune(  # pyright: ignore[reportInconsistentOverload]
    denoiser: Denoise,
    schedule: Schedule,
    num_calls: int,
    noise: Data,
    *,
    image: Data | None = None,
    strength: float = 1.0,
    max_calls: int | None = None,
    batch_size: int | None = None,
    gradient_steps: int = 0,
    loss: Loss | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    report: bool = False,
) -> Plan | tuple[Plan, TuneReport]:
    """Distil a converged solver into a deterministic plan of few network evaluations (NFE).

    The plan is a bespoke non-stationary solver (Shaul et al. 2024, arXiv 2403.01329): its levels
    and multistep weights are all free. By default they are fitted with no data and no gradient.
    Every fourth example is held out. If no fit beats the stock solvers on those, the best of them
    is returned. On Ctrl-C the best plan so far is returned, with a warning.

    Args:
        denoiser: From :func:`denoiser`, with the guidance that you will sample with, or any
            callable ``(x, level) -> x0``. One that JAX cannot trace is called on NumPy arrays.
        schedule: The schedule that the network was trained on.
        num_calls: The length of the plan.
        noise: A batch of unit normal noise: an array or a pytree. 16 images will do; data of few
            dimensions needs hundreds of examples.
        image: For image to image, a batch of data like the noise.
        strength: For image to image, the share of the schedule's time that the plan covers.
        max_calls: The most evaluations of the whole batch to spend before any gradient steps.
            The default is 300, or 12 for each call of a plan longer than 25.
        batch_size: The most examples in one network call. The conditioning that was passed to
            :func:`denoiser` or ``guided`` is split to match.
        gradient_steps: Natural gradient steps on the final error, each on ``batch_size`` examples.
        loss: For those steps, a distance ``loss(samples, targets)`` in place of the RMS, such as
            one between the features of a pretrained network.
        checkpoint: A new file that always holds the best plan so far.
        progress: Draw a bar on standard error.
        report: Also return a :class:`TuneReport`.

    Example:
        >>> data = js.reference.GaussianMixture.create(jnp.array([[-1.0] * 8, [1.0] * 8]), 0.5)
        >>> noise = jax.random.normal(jax.random.key(0), (64, 8))
        >>> js.tune(data.denoise, js.continuous.flow(), 5, noise, progress=False).num_calls
        5
    """
    check_schedule(schedule)
    count, batch = size("num_calls", num_calls, 1, MAX_CALLS), trees.as_data("noise", noise)
    steps, wrapped = size("gradient_steps", gradient_steps, 0, 10**6), as_denoiser(denoiser)
    if any(isinstance(x, Tracer) for x in jax.tree.leaves((batch, image, schedule, wrapped))):
        raise TypeError("tune cannot be traced. Call it once outside jit, and keep the plan.")
    if loss is not None and not steps:
        raise ValueError("loss= is for the gradient steps. Pass gradient_steps= too.")
    arguments.check_new_file(checkpoint)
    arguments.check_batch(batch)
    chunk = None if batch_size is None else size("batch_size", batch_size, 1, 2**31)
    refuse_raw_network(denoiser, batch, failed=False)
    arguments.check_same_schedule(wrapped, schedule)
    like, stock = arguments.stock_plans(schedule, count, float(within("strength", strength, 0, 1)))
    reserved = (len(stock) + 1) * count
    budget = max(300, 12 * count) if max_calls is None else max_calls
    budget = size("max_calls", budget, reserved + max(16, 2 * count), 10**5)

    network = Network(wrapped, batch, image, like, chunk, budget, progress)
    if steps and network.failure:
        raise ValueError("gradient_steps needs a denoiser that JAX can trace.") from network.failure
    wanted = max(int(np.clip(budget // 3, *settings.TEACHER_STEPS)), 3 * count)
    most = 2 * (budget - reserved) // 3  # A run of half the steps checks it.
    teacher = Teacher(network, schedule, like, min(wanted, most))
    best, interrupted = _baseline(teacher, stock, count), False
    try:
        for plan in _improvements(teacher, best, count, steps, loss or distance):
            if checkpoint is not None:
                plan.save(checkpoint)
    except KeyboardInterrupt:
        interrupted = True
        warnings.warn("tune was interrupted. It returns its best plan so far.", stacklevel=2)
    if progress and not steps:
        show_progress("tuning", network.calls, network.calls)
    return (best.plan, best.report(interrupted)) if report else best.plan


def _baseline(teacher: Teacher, stock: dict[str, Plan], count: int) -> Best:
    """Run the stock plans, and lengthen the teacher until it is clearly better than they are."""
    network = teacher.network
    samples = {name: network.sketch(network.run(plan)) for name, plan in stock.items()}
    rounding = max(1e-3, *(float(jnp.finfo(name).eps) for name in network.dtypes))
    while True:
        best = Best(teacher, stock, samples)
        floor = rounding * max(teacher.scale, rounding)
        if teacher.error <= max(settings.CONVERGED * best.stock_error, floor):
            return best
        if network.left < 2 * teacher.steps + count:
            raise ValueError(
                f"max_calls is {network.budget}, which is too few for the teacher to converge: its "
                f"own error is about {teacher.error:.2g}, and a stock solver's "
                f"{best.stock_error:.2g}. Raise it, and check that the denoiser is deterministic."
            )
        teacher.run(2 * teacher.steps)


def _improvements(
    teacher: Teacher, best: Best, count: int, steps: int, loss: Loss
) -> Iterator[Plan]:
    """Each plan that ``best`` keeps, in turn."""
    yield best.plan
    fit = None
    with np.errstate(over="ignore", invalid="ignore"):  # A trial may diverge. It is then dropped.
        for fit in search(teacher, count):
            if best.offer(fit.plan, rms(fit.residual)):
                yield best.plan
    for plan, errors in refine(teacher, fit, steps, loss) if fit and steps else ():
        if best.offer(plan, errors):
            yield best.plan
