"""Natural gradient descent on all rows and levels together, by backpropagation through the run.

A plan's parameters offset one another almost exactly. There are only a few dozen of them,
so the whole empirical Fisher matrix can precondition them (Le Roux et al. 2007).
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsched._support.arrays import to_device
from jaxsched._support.progress import show_progress
from jaxsched.denoising._held import Held
from jaxsched.denoising.adapters import take_examples
from jaxsched.denoising.state import unchanged
from jaxsched.level import broadcast, take
from jaxsched.sampling.plan import Plan, Row, advance
from jaxsched.tuning import settings
from jaxsched.tuning.network import Network, fetch, grid_of, rms
from jaxsched.tuning.regression import OFFSET, POSITION, Fit
from jaxsched.tuning.search import inward
from jaxsched.tuning.teacher import Teacher

Loss = Callable[[Any, Any], Array]


def distance(x: Any, target: Any) -> Array:
    """Each example's RMS difference."""
    rows = jax.tree.map(lambda a, b: (a - b).reshape(len(a), -1), x, target)
    rows = jax.tree.leaves(rows)
    squares = sum(jnp.sum(row**2, axis=1).astype("float32") for row in rows)
    return jnp.sqrt(squares / sum(row.shape[1] for row in rows) + 1e-30)


def refine(teacher: Teacher, fit: Fit, steps: int, loss: Loss) -> Iterator[tuple[Plan, np.ndarray]]:
    """Yield the plan and its errors from time to time, if it beats ``fit`` on held-out examples."""
    network, held = teacher.network, Held(loss)

    def judge(plan: Plan) -> tuple[float, np.ndarray]:
        pair = network.run(plan), teacher.sample
        held_out = np.flatnonzero(~network.fitted)[:, None]
        total = sum(float(jnp.mean(held(*take_examples(pair, one)))) for one in held_out)
        return total, rms(network.sketch(pair[0]) - teacher.end)

    before, epoch = judge(fit.plan)[0], network.size // network.chunk
    for done, plan in enumerate(_descend(teacher, fit, steps, held), 1):
        if done == steps or done % max(steps // 4, 4 * epoch) == 0:
            after, errors = judge(plan)
            if after < before:
                yield plan, errors


def _descend(teacher: Teacher, fit: Fit, steps: int, loss: Loss) -> Iterator[Plan]:
    """Yield the plan after each step. A step takes one chunk of the fitted examples."""
    network, plan, count = teacher.network, fit.plan, fit.plan.num_calls
    weights = np.append(plan.start_gain, plan.weights).astype(float)
    positions = np.clip(fit.parameters[:, POSITION] + fit.parameters[:, OFFSET], 0, 1)
    gradient = jax.jit(jax.value_and_grad(functools.partial(_loss, network)))
    staged, natural = network.staged[network.chunk], _NaturalGradient()
    for done, examples in zip(range(steps), _minibatches(network), strict=False):
        nudges = inward(positions)
        grids = grid_of(plan), grid_of(plan.replace(levels=teacher.levels(positions + nudges)))
        copies = np.tile(np.append(weights, np.zeros(count)), (len(examples), 1))
        batch = network.memory(examples), *network.part((network.start, teacher.sample), examples)
        value, slopes = gradient(*to_device((copies, grids)), plan, staged, loss, *batch)
        step = natural.step(float(value), fetch(slopes)[network.fitted[examples]] * len(examples))
        step *= settings.LEARNING_RATE * min(10 * (done + 1) / steps, 1 - done / steps)
        weights = weights - step[:-count]
        positions = np.clip(positions - nudges * step[-count:], 0, 1)
        fields = {"start_gain": weights[0], "weights": weights[1:].reshape(count, -1)}
        plan = plan.replace(**to_device(fields | {"levels": teacher.levels(positions)}))
        if network.progress:
            show_progress("refining", done + 1, steps)
        yield plan


class _NaturalGradient:
    """Running means of the loss, of its gradient and of the empirical Fisher matrix."""

    count, loss, momentum, fisher = 0, 0.0, np.zeros(()), np.zeros(())

    def step(self, loss: float, slopes: np.ndarray) -> np.ndarray:
        """Given each example's gradient, a step that changes its loss by about the mean loss."""
        if not np.isfinite(loss + slopes.sum()):
            return np.zeros(slopes.shape[1])
        self.count += 1
        fast, slow = (1 / min(self.count, window) for window in settings.WINDOWS)
        self.loss += fast * (abs(loss) - self.loss)
        self.momentum = self.momentum + fast * (slopes.mean(axis=0) - self.momentum)
        self.fisher = self.fisher + slow * (slopes.T @ slopes / len(slopes) - self.fisher)
        damping = np.diag(settings.FISHER_DAMPING * np.diag(self.fisher) + 1e-30)
        step = np.linalg.solve(self.fisher + damping, self.momentum)
        return self.loss * step / np.sqrt(step @ self.momentum + 1e-30)


def _minibatches(network: Network) -> Iterator[np.ndarray]:
    random, queue = np.random.default_rng(0), []
    while True:
        while len(queue) < network.chunk:
            queue += random.permutation(np.flatnonzero(network.fitted)).tolist()
        whole = network.chunk == network.size
        yield np.arange(network.size) if whole else np.array(queue[: network.chunk])
        del queue[: network.chunk]


def _loss(
    network: Network,
    copies: Array,
    grids: Any,
    plan: Plan,
    staged: Any,
    loss: Loss,
    memory: Any,
    start: Any,
    target: Any,
) -> Array:
    """Each example has its own copy of the parameters, and so its own gradient.

    That gradient holds the activations of one evaluation at a time.
    """
    count = plan.num_calls
    weights, nudges = copies[:, 1:-count].reshape(len(copies), count, -1), copies[:, -count:]

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def row(carry: Any, index: Array) -> Any:
        state, memory = carry
        step, nudged = (network.step(grid, index) for grid in grids)
        estimate, new = staged.step(memory, state.x, step)
        other, _ = staged.step(*jax.lax.stop_gradient((memory, state.x)), nudged)
        x0 = jax.tree.map(functools.partial(_nudged, nudges[:, index]), estimate.x0, other.x0)
        own = Row(take(plan.levels, index), weights[:, index], plan.store[index], None)
        return (advance(own, state, x0), unchanged(new, memory)), None

    state = plan.replace(start_gain=copies[:, 0]).init(start=start)
    return jnp.mean(loss(jax.lax.scan(row, (state, memory), jnp.arange(count))[0][0].x, target))


@jax.custom_jvp
def _nudged(nudge: Array, x0: Array, other: Array) -> Array:
    """x0, with ``other - x0`` as its derivative in each example's ``nudge``.

    The denoiser has one level for the whole batch, so autodiff would give only their sum.
    """
    return x0


@_nudged.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    _, x0, other = primals
    return x0, tangents[1] + broadcast(x0, tangents[0]) * (other - x0)
