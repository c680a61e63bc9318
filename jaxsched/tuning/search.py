"""Levenberg-Marquardt on the final error, with finite differences.

Least squares brings each state near the teacher's, but cannot tell which errors the network will
amplify. Changing one parameter and running on to the end shows that.
"""

from collections.abc import Iterator

import numpy as np

from jaxsched.tuning import choice, settings
from jaxsched.tuning.regression import (
    MOVES,
    OFFSET,
    POSITION,
    SCALE,
    Fit,
    advance,
    begin,
    finish,
)
from jaxsched.tuning.teacher import Teacher


def search(teacher: Teacher, count: int) -> Iterator[Fit]:
    """Spend what is left of the budget on a plan of ``count`` rows. Yield each improvement."""
    network, padding = teacher.network, [(0, 0), (0, MOVES + settings.HISTORY)]
    starts = choice.candidates(teacher, count)[: network.left // count]
    fits = (finish(teacher, np.pad(start[:, None], padding), begin(teacher)) for start in starts)
    yield (best := min(fits, key=lambda fit: fit.error))
    while 0 < best.error < np.inf and (entries := _affordable(count, network.left - 2 * count)):
        step = _step(teacher, best, entries)
        for length in (1, 0.5, 0.25)[: network.left // count]:
            parameters = best.parameters + length * step
            parameters[:, POSITION] = parameters[:, POSITION].clip(0, 1)
            trial = finish(teacher, parameters, begin(teacher))
            if trial.error < best.error:
                yield (best := trial)
                break
        else:
            return


def columns() -> list[int]:
    """Those of the parameters, the most useful first."""
    return [*range(MOVES, MOVES + 1 + settings.HISTORY), SCALE, OFFSET, POSITION]


def _affordable(count: int, calls: int) -> list[tuple[int, int]]:
    """The parameters whose derivatives fit in the budget. One in row i costs the rows from i on."""
    entries = []
    for column in columns():
        for row in reversed(range(count)):
            if column < MOVES + row and count - row <= calls:
                calls -= count - row
                entries.append((row, column))
    return sorted(entries)


def _step(teacher: Teacher, best: Fit, entries: list[tuple[int, int]]) -> np.ndarray:
    """The damped Gauss-Newton step in these parameters."""
    fitted, run, changes = teacher.network.fitted, begin(teacher), []
    residual, differences = best.residual[fitted], _differences(teacher, best)
    for entry in entries:
        while len(run.rows) < entry[0]:  # The rows before it are shared.
            run = advance(teacher, best.parameters, run)
        parameters = best.parameters.copy()
        parameters[entry] += differences[entry]
        change = residual - finish(teacher, parameters, run).residual[fitted]
        changes.append(np.nan_to_num(change).ravel())
    jacobian = np.array(changes)
    normal = jacobian @ jacobian.T
    normal += np.diag(settings.DAMPING * np.diag(normal) + 1e-30)
    step = np.zeros_like(differences)
    step[*np.transpose(entries)] = np.linalg.solve(normal, jacobian @ residual.ravel())
    # Parameters that jump far can fit by huge weights, which amplify the network's rounding.
    return step.clip(-settings.TRUST, settings.TRUST) * differences


def _differences(teacher: Teacher, fit: Fit) -> np.ndarray:
    """Finite-difference steps that move the sample by about its error, and so exceed rounding."""
    positions, error = fit.parameters[:, POSITION], fit.error
    steps = np.outer(error * teacher.radius(positions), np.ones(fit.parameters.shape[1]))
    steps[:, SCALE] = error / teacher.scale
    steps[:, POSITION] = steps[:, OFFSET] = inward(positions)
    return steps


def inward(positions: np.ndarray) -> np.ndarray:
    """The finite-difference step of each position, away from the nearer end."""
    return np.where(positions < 0.5, 1, -1) * settings.DIFFERENCE / len(positions)
