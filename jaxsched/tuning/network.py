"""The denoiser on one batch of noise: counted, in chunks, and compiled unless it is outside JAX."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from jaxsched._support.arrays import host_tree, xp
from jaxsched._support.progress import show_progress
from jaxsched.denoising.adapters import Examples, on_numpy, take_examples
from jaxsched.denoising.protocol import Denoiser, Step
from jaxsched.denoising.state import first_state, unchanged
from jaxsched.level import NoiseLevel, take, widened
from jaxsched.sampling._staging import stage
from jaxsched.sampling.plan import Plan, widest
from jaxsched.tuning import settings


class Network:
    """Evaluates a denoiser on the batch.

    Attributes:
        start: The batch's x at the first level.
        fitted: Whether each example may be fitted on. The others are held out.
        calls: The evaluations of the whole batch so far.
        failure: Why the denoiser cannot be traced, or None if it can.
    """

    def __init__(
        self,
        denoiser: Denoiser,
        noise: Any,
        image: Any,
        like: Plan,
        batch_size: int | None,
        budget: int,
        progress: bool,
    ) -> None:
        self._noise, self._image, self.start = noise, image, like.init(noise, image=image).x
        self.budget, self.progress, self._whole = budget, progress, batch_size is None
        self.calls, self.failure, self._denoiser = 0, None, denoiser
        leaves = jax.tree.leaves(noise)
        self.size, self.dtypes = len(leaves[0]), tuple(leaf.dtype.name for leaf in leaves)
        self.fitted = np.arange(self.size) % settings.HELD_OUT != 1
        self.chunk = chunk = min(batch_size or self.size, self.size)
        self._chunks = np.split(np.arange(self.size), range(chunk, self.size, chunk))
        widths = [leaf.size // self.size for leaf in leaves]
        share, random = min(1, settings.SKETCH / self.size / sum(widths)), np.random.default_rng(0)
        self._picks = [np.sort(random.choice(w, math.ceil(share * w), False)) for w in widths]
        for name, data in {"noise": noise, "image": image}.items():
            for example in (
                () if data is None else np.flatnonzero(np.isnan(self.sketch(data)[:, 0]))
            ):
                raise ValueError(f"{name}[{example}] holds NaN or infinity. Replace that example.")
        try:
            self.staged = {size: self._stage(size) for size in set(map(len, self._chunks))}
            self._steps = {
                size: functools.partial(staged.compiled(_step), staged)
                for size, staged in self.staged.items()
            }
        except Exception as error:  # Each foreign library rejects a tracer in its own way.
            self.failure, self._denoiser = error, on_numpy(denoiser)

    @property
    def left(self) -> int:
        """How many more evaluations the budget allows."""
        return self.budget - self.calls

    def part(self, x: Any, examples: np.ndarray) -> Any:
        """Some examples of a batch."""
        return x if self.chunk == self.size else take_examples(x, examples)

    def memory(self, examples: np.ndarray) -> Any:
        """The denoiser's first state for some examples."""
        return first_state(self._wrapped(examples), self.part(self.start, examples))

    def memories(self) -> list[Any]:
        """That of each chunk."""
        return list(map(self.memory, self._chunks))

    def step(self, grid: NoiseLevel, index: Any) -> Step:
        """The step from one level of a grid to the next."""
        typed = jax.tree.map(lambda column: column.astype(widest(self.start)), grid)
        levels = take(typed, index), take(typed, index + 1)
        return Step(xp.asarray(index).astype("uint32"), *levels, dtypes=self.dtypes)

    def evaluate(self, memories: list[Any], x: Any, step: Step) -> tuple[Any, list[Any]]:
        """The estimate of x0 for the whole batch, and each chunk's next state."""
        results = []
        for examples, memory in zip(self._chunks, memories, strict=True):
            own = functools.partial(_step, self._wrapped(examples))
            function = own if self.failure else self._steps[len(examples)]
            results.append(jax.block_until_ready(function(memory, self.part(x, examples), step)))
        self.calls += 1
        if self.progress and self.left > 0:
            show_progress("tuning", self.calls, self.budget)
        parts, new = zip(*results, strict=True)
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts), list(new)

    def run(self, plan: Plan, record: list[Any] | None = None) -> Any:
        """Sample, and add sketches of each x and its estimate to ``record``."""
        state = plan.init(self._noise, image=self._image)
        memories, grid = self.memories(), grid_of(plan)
        for index in range(plan.num_calls):
            x0, memories = self.evaluate(memories, state.x, self.step(grid, index))
            if record is not None:
                record.append((self.sketch(state.x), self.sketch(x0)))
            state = plan.step(state, x0)
        return state.x

    def sketch(self, x: Any) -> np.ndarray:
        """The same few coordinates of each example, as a row; NaN if any at all is not finite."""
        return fetch(_sketch(jax.tree.leaves(x), self._picks))

    def _wrapped(self, examples: np.ndarray) -> Denoiser:
        return self._denoiser if self._whole else Examples(self._denoiser, examples, self.size)

    def _stage(self, size: int) -> Any:
        examples, blank = np.arange(size), NoiseLevel(jnp.zeros(2), jnp.zeros(2), jnp.zeros(2))
        inputs = self.memory(examples), self.part(self.start, examples), self.step(blank, 0)
        return stage(self._wrapped(examples), *inputs)


def fetch(x: Array) -> np.ndarray:
    """The whole of an array, which may lie on several hosts."""
    local = x if x.is_fully_addressable else multihost_utils.process_allgather(x, True)
    return np.asarray(local, np.float64)


def grid_of(plan: Plan) -> NoiseLevel:
    """A plan's levels and then its end."""
    return jax.tree.map(
        lambda own, ends: xp.append(own, ends[1]), *host_tree((plan.levels, plan.ends))
    )


def rms(rows: np.ndarray) -> np.ndarray:
    """The root mean square along the last axis; infinite for NaN."""
    return np.nan_to_num(np.sqrt(np.mean(rows**2, axis=-1)), nan=np.inf, posinf=np.inf)


def _step(denoiser: Any, memory: Any, x: Any, step: Step) -> tuple[Any, Any]:
    estimate, new = denoiser.step(memory, x, step)
    return jax.tree.map(widened, estimate.x0), unchanged(new, memory)


@jax.jit
def _sketch(leaves: list[Array], picks: list[Array]) -> Array:
    rows = [leaf.reshape(len(leaf), -1).astype(widest(leaves)) for leaf in leaves]
    finite = jnp.stack([jnp.isfinite(row).all(axis=1, keepdims=True) for row in rows]).all(axis=0)
    picked = [row[:, own] for row, own in zip(rows, picks, strict=True)]
    return jnp.where(finite, jnp.concatenate(picked, axis=1), jnp.nan)
