"""Schedules, solvers and probes that several test files use."""

import contextlib
import functools

import jax
import jax.numpy as jnp

import jaxsched as js

SCHEDULES = {
    "plain": js.discrete.linear,
    "zero_snr": lambda: js.rescale_zero_terminal_snr(js.discrete.scaled_linear()),
    "scaled": lambda: js.scale_input(js.continuous.linear(), 0.5),
    "flow": lambda: js.continuous.flow(3.0),
    "edm": js.continuous.edm,
}

GRIDS = {
    name: getattr(js.grids, name)
    for name in ("trailing", "leading", "linspace", "karras", "log_snr")
}

SOLVERS = {
    "ddim": js.solvers.ddim,
    "ddim_eta": functools.partial(js.solvers.ddim, eta=0.5),
    "ddpm": js.solvers.ddpm,
    "ddpm_large": functools.partial(js.solvers.ddpm, variance="large"),
    "euler_ancestral": js.solvers.euler_ancestral,
    "heun": js.solvers.heun,
    **{f"dpmpp{k}": functools.partial(js.solvers.dpmpp, order=k) for k in (1, 2, 3)},
    **{f"sde{k}": functools.partial(js.solvers.dpmpp, order=k, sde=True) for k in (1, 2, 3)},
    **{f"unipc{k}": functools.partial(js.solvers.unipc, order=k) for k in (1, 2, 3)},
    **{f"deis{k}": functools.partial(js.solvers.deis, order=k) for k in (2, 3)},
    "lms": js.solvers.lms,
    "plms": js.solvers.plms,
    "lcm": js.solvers.lcm,
}


def mixture():
    means = jnp.array([[-1.0, 0.5], [1.5, -0.5]])
    return js.reference.GaussianMixture.create(means, jnp.array([0.4, 0.6]), jnp.array([0.4, 0.6]))


def numbers(tree):
    """All that a pytree holds, as one vector."""
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def normal(seed, *shape):
    return jax.random.normal(jax.random.key(seed), shape)


@contextlib.contextmanager
def compiles():
    """Yield a list that gains an entry for each program that XLA compiles."""
    events = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
