"""What a fitted plan is compared with. Each function returns samples of the unseen noise."""

import functools
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsched as js
from benchmarks.cache import cached
from benchmarks.problems import CHUNK, CIFAR, errors, rms

SCREENS = (4, 32)  # The seeds on which all diffusers' set-ups are ranked, and then the finalists.
STOCK_GRIDS = ("trailing", "linspace", "karras", "log_snr")
STOCK_SOLVERS = {
    "DDIM": js.solvers.ddim,
    "LMS": js.solvers.lms,
    **{
        f"{solver.__name__} {order}": functools.partial(solver, order=order, taper=order)
        for solver in (js.solvers.dpmpp, js.solvers.unipc, js.solvers.deis)
        for order in (2, 3)
    },
}
# The solvers that GITS and LD3 choose times for.
SOLVERS = {"iPNDM": js.solvers.ipndm, "UniPC": js.solvers.unipc}


def stock(problem, calls):
    """The best of our own 32 set-ups, ranked on the first two chunks of seeds."""

    def compute():
        plans = {
            f"{name}, {grid}": solver(getattr(js.grids, grid)(problem.schedule, calls))
            for name, solver in STOCK_SOLVERS.items()
            for grid in STOCK_GRIDS
        }
        few = problem.unseen[: 2 * CHUNK]
        name = min(plans, key=lambda name: rms(problem.errors(problem.sample(plans[name], few))))
        return name, problem.sample(plans[name])

    return cached(f"{problem.name}_stock_{calls}", compute)


def diffusers_best(problem, calls, finalists):
    """The best of 19 set-ups of diffusers' own schedulers."""
    setups = {"DDIM": ("DDIMScheduler", {"clip_sample": False})}
    for name, order, grid in itertools.product(
        ("DPMSolver", "UniPC", "DEIS"), (2, 3), ("default", "karras", "exponential")
    ):
        sigmas = {} if grid == "default" else {f"use_{grid}_sigmas": True}
        options = {"solver_order": order} | sigmas
        setups[f"{name} {order}, {grid}"] = f"{name}MultistepScheduler", options

    def run(name, count):
        compute = functools.partial(_diffusers, problem, *setups[name], calls, count)
        return cached(f"cifar_diffusers_{name}_{calls}_{count}", compute)

    def ranked(names, count):
        return sorted(names, key=lambda name: rms(problem.errors(run(name, count))))

    best = ranked(setups, SCREENS[0])[:finalists]
    name = (ranked(best, SCREENS[1]) if finalists > 1 else best)[0]
    return name, run(name, len(problem.unseen))


def _diffusers(problem, kind, options, calls, count):
    import diffusers
    import torch

    config = json.loads((js.reference.fetch(CIFAR) / "scheduler_config.json").read_bytes())
    scheduler = getattr(diffusers, kind).from_config(config, **options)
    scheduler.set_timesteps(calls)
    x = torch.from_numpy(problem.unseen[:count])
    for t in scheduler.timesteps:
        chunks = (chunk.numpy() for chunk in x.split(CHUNK))
        noise = [_call(problem.network, c, np.full(len(c), t.item(), "f")) for c in chunks]
        x = scheduler.step(torch.from_numpy(np.concatenate(noise)), t, x).prev_sample
    return x.numpy()


@jax.jit
def _call(network, x, t):
    return network(x, t)


def gits(problem, calls):
    """GITS (Chen et al. 2024, arXiv 2405.11326), on the 16 seeds that `tune` gets.

    Dynamic programming picks the times, out of a teacher's 60, with the least sum of Euler's local
    errors, each weighted gamma times as much as the one before. Gamma and the solver are those
    that do best on these seeds.
    """

    def compute():
        noise, (grid, x, x0) = problem.noise(1, 16), _teacher(problem)
        x, ratio = x / np.reshape(grid.alpha, (-1, 1, 1, 1, 1)), np.float64(grid.sigma / grid.alpha)
        cost = np.full((61, 61), np.inf)
        for i, j in itertools.combinations(range(61), 2):
            cost[i, j] = errors(x0[i] + ratio[j] / ratio[i] * (x[i] - x0[i]), x[j]).mean()
        choices = {
            (name, gamma): np.asarray(grid.t)[_cheapest_path(cost, calls, gamma)]
            for name in SOLVERS
            for gamma in (0.85, 1.0, 1.15)
        }
        plans = {key: _plan(problem, key[0], times) for key, times in choices.items()}
        key = min(plans, key=lambda key: rms(errors(problem.sample(plans[key], noise), x[-1])))
        return key, choices[key], problem.sample(plans[key])

    return cached(f"cifar_gits_{calls}", compute)


def _teacher(problem):
    """The grid, states and estimates of 60 steps of iPNDM."""
    noise, grid = problem.noise(1, 16), js.grids.karras(problem.schedule, 60)

    def trajectory():
        teacher = js.solvers.ipndm(grid)
        steps = js.sample(problem.denoiser(16), teacher, noise, trajectory=True)[1]
        return np.concatenate([teacher.init(noise).x[None], steps.x]), np.asarray(steps.x0)

    return grid, *cached("cifar_gits_teacher", trajectory)


def _cheapest_path(cost, steps, gamma):
    """The nodes from which each of so many steps leaves, on the way from the first to the last."""
    value, pointers = cost[:, -1], []
    for _ in range(steps - 1):
        total = cost + gamma * value
        value, pointers = total.min(axis=1), [total.argmin(axis=1), *pointers]
    return list(itertools.accumulate(pointers, lambda node, best: best[node], initial=0))


def _plan(problem, solver, times):
    return SOLVERS[solver](js.grids.from_times(problem.schedule, times))


def fitted_times(problem, calls, steps=40):
    """Times alone, in the manner of LD3 (Tong et al. 2024, arXiv 2405.15506).

    From GITS's times, Adam learns the solver's times, and apart from them those that the network
    is told. The loss is the RMS distance to GITS's teacher, with no LPIPS and fixed noise.
    """

    def run(network, parameters, noise):
        gaps = jax.nn.softmax(parameters["gaps"])
        times = problem.schedule.last_time * (1 - jnp.cumsum(gaps) + gaps)
        offsets = parameters["offsets"] * problem.schedule.last_time / calls

        def told(x, t):
            return network(x, t + offsets[jnp.argmin(abs(times - t[0]))])

        return js.sample(js.denoiser(problem.diffusion, told), _plan(problem, solver, times), noise)

    @jax.jit
    @jax.grad
    def gradient(parameters, network, noise, target):
        return jnp.sqrt(jnp.mean((run(network, parameters, noise) - target) ** 2, (1, 2, 3))).mean()

    def compute():
        noise, random = problem.noise(1, 16), np.random.default_rng(0)
        targets = _teacher(problem)[1][-1]
        gaps = np.maximum(-np.diff(start, append=0), 1)
        parameters = {"gaps": jnp.log(gaps), "offsets": jnp.zeros(calls)}
        optimizer = optax.adam(optax.linear_schedule(0.05, 0, steps))
        state = optimizer.init(parameters)
        for _ in range(steps):
            some = random.choice(16, 4, replace=False)
            slope = gradient(parameters, problem.network, noise[some], targets[some])
            updates, state = optimizer.update(slope, state)
            parameters = optax.apply_updates(parameters, updates)
        chunks, compiled = np.split(problem.unseen, len(problem.unseen) // CHUNK), jax.jit(run)
        return solver, np.concatenate([compiled(problem.network, parameters, z) for z in chunks])

    (solver, _), start, _ = gits(problem, calls)
    return cached(f"cifar_fitted_times_{calls}_{steps}", compute)
