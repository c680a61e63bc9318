"""The same DPM-Solver++ 2M sampler in each library, around a network that costs next to nothing.

Run as a script, it times one library from config to first sample in this fresh process.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxsched as js
from benchmarks import peers
from benchmarks.timing import once

CONFIG = {
    "_class_name": "DPMSolverMultistepScheduler",
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
}


def network(x, t):
    return 0.9 * x + 1e-4 * t.reshape(-1, 1, 1, 1)


def ours(steps):
    """A function of (state, noise), and its state."""
    config = js.from_diffusers(CONFIG)
    return lambda state, noise: js.sample(*state, noise), (
        config.denoiser(network),
        config.plan(steps),
    )


def flax(cls, steps, shape):
    scheduler = cls.from_config(CONFIG)

    def run(state, noise):
        def step(carry, t):
            x, state = carry
            output = network(x, jnp.broadcast_to(t, len(x)))
            return scheduler.step(state, output, t, x, return_dict=False), None

        return jax.lax.scan(step, (noise, state), state.timesteps)[0][0]

    return run, scheduler.set_timesteps(scheduler.create_state(), steps, shape)


def torch_loop(steps, noise):
    import diffusers
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    scheduler = diffusers.DPMSolverMultistepScheduler.from_config(CONFIG)
    scheduler.set_timesteps(steps, device)
    start = torch.from_numpy(np.array(noise)).to(device)

    def run():
        x, scheduler._step_index, scheduler.lower_order_nums = start, 0, 0
        for t in scheduler.timesteps:
            x = scheduler.step(network(x, t.expand(len(x))), t, x).prev_sample
        if device == "cuda":
            torch.cuda.synchronize()
        return x

    return run


def cold(folder=None):
    cls = folder and peers.flax_scheduler(folder)
    noise = jax.device_put(np.ones((1, 4, 64, 64), np.float32))
    jax.jit(jnp.negative)(noise).block_until_ready()  # Starting XLA is no part of either library.

    def first_sample():
        run, state = flax(cls, 20, noise.shape) if cls else ours(20)
        return (jax.jit(run) if cls else run)(state, noise)

    return once(first_sample)


if __name__ == "__main__":
    print(cold(*sys.argv[1:]))
