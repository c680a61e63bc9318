"""A plan whose rows are found by least squares, one after another, as it runs.

Each row brings the plan's own x and earlier estimates nearest to the teacher's next state.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxsched._support.arrays import to_device
from jaxsched.sampling.plan import Plan
from jaxsched.tuning import settings
from jaxsched.tuning.network import grid_of, rms
from jaxsched.tuning.teacher import Teacher

# The columns of the parameters, which have a row for each network evaluation.
POSITION = 0
"""Where on the teacher's trajectory its input should be."""
OFFSET = 1
"""The time offset: how far from there is the level that the network is given."""
SCALE = 2
"""A relative change in the size of its input."""
MOVES = 3
"""From here on, a move of its input along what each estimate adds to the newer ones."""


class Run(NamedTuple):
    """A run between two rows.

    Attributes:
        terms: x, and then the estimates that the next row may use, newest first.
        sketches: Theirs, on the fitted examples.
        memories: The denoiser's state.
        rows: The gain on the starting point, and then the weights of each row so far.
    """

    terms: tuple[Any, ...]
    sketches: tuple[np.ndarray, ...]
    memories: list[Any]
    rows: tuple[np.ndarray, ...] = ()


class Fit(NamedTuple):
    """A finished run.

    Attributes:
        parameters: What it was made from.
        plan: The plan that repeats it on any noise.
        residual: The sketch of the teacher's sample less its own.
        error: The RMS of that on the fitted examples.
    """

    parameters: np.ndarray
    plan: Plan
    residual: np.ndarray
    error: float


def begin(teacher: Teacher) -> Run:
    """The run before its first row."""
    network = teacher.network
    return Run((network.start,), (_sketch(teacher, network.start),), network.memories())


def advance(teacher: Teacher, parameters: np.ndarray, run: Run) -> Run:
    """Fit and apply the next row, and evaluate the network on its result."""
    network, index = teacher.network, len(run.rows)
    own = parameters[index]
    weights, gram = _least_squares(teacher, run, teacher.state(own[POSITION]))
    # In a basis of what each estimate adds to the newer ones, since they are almost parallel.
    moves = np.linalg.solve(np.linalg.cholesky(gram[1:, 1:]).T, own[MOVES:][: len(gram) - 1])
    weights = weights * (1 + own[SCALE]) + np.append(0, moves)
    x = combine(weights, run.terms)
    levels = teacher.levels(parameters[:, POSITION] + parameters[:, OFFSET])
    step = network.step(grid_of(teacher.like.replace(levels=levels)), index)
    x0, memories = network.evaluate(run.memories, x, step)
    older = np.s_[1 : 1 + settings.HISTORY]
    sketches = _sketch(teacher, x), _sketch(teacher, x0), *run.sketches[older]
    terms = x, x0, *run.terms[older]
    return Run(terms, sketches, memories, (*run.rows, weights))


def finish(teacher: Teacher, parameters: np.ndarray, run: Run) -> Fit:
    """Take a run to its end."""
    while len(run.rows) < len(parameters):
        run = advance(teacher, parameters, run)
    last, _ = _least_squares(teacher, run, teacher.end)
    gain, *rows = *run.rows, last
    fields = {
        "levels": teacher.levels(parameters[:, POSITION] + parameters[:, OFFSET]),
        "weights": np.array([np.pad(row, (0, len(last) - len(row))) for row in rows]),
        "store": np.tile([0.0, 1.0], (len(rows), 1)),
        "start_gain": gain[0],
    }
    residual = teacher.end - teacher.network.sketch(combine(last, run.terms))
    error = float(rms(residual[teacher.network.fitted].ravel()))
    plan = teacher.like.replace(**to_device(fields))
    return Fit(parameters, plan, residual, error)


@jax.jit
def combine(weights: Array, terms: tuple[Any, ...]) -> Any:
    """A weighted sum of data."""

    def total(*arrays: Array) -> Any:
        return sum(weights[k].astype(array.dtype) * array for k, array in enumerate(arrays))

    return jax.tree.map(total, *terms)


def _sketch(teacher: Teacher, x: Any) -> np.ndarray:
    return np.nan_to_num(teacher.network.sketch(x)[teacher.network.fitted]).ravel()


def _least_squares(teacher: Teacher, run: Run, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    terms, wanted = np.array(run.sketches), target[teacher.network.fitted].ravel()
    gram = terms @ terms.T / len(wanted)
    # A ridge at the level of float32 rounding, below which the sketches tell nothing.
    gram += np.diag(1e-12 * np.diag(gram) + 1e-30)
    return np.linalg.solve(gram, terms @ wanted / len(wanted)), gram
