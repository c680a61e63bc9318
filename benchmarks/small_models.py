"""Two small UNets, trained here on patches of the photographs that ship with scikit-image."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import skimage.data
import skimage.transform
from flax import nnx

import jaxsched as js

PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")
SHAPE = (16, 16, 3)


class Conditional(nnx.Module):
    """Takes the photograph's number, or -1 for none, as further input planes."""

    def __init__(self, rngs):
        self.unet = js.reference.UNet(channels=7, widths=(32, 64), blocks=1, groups=8, rngs=rngs)

    def __call__(self, x, t, label):
        planes = jnp.broadcast_to(jax.nn.one_hot(label, 4)[:, None, None], (*x.shape[:3], 4))
        return self.unet(jnp.concatenate([x, planes], axis=-1), t)[..., :3]


def batches(steps, size=32):
    random = np.random.default_rng(0)
    photos = [getattr(skimage.data, name)() / 127.5 - 1 for name in PHOTOS]
    photos = [skimage.transform.rescale(p, 0.25, channel_axis=-1) for p in photos]
    for _ in range(steps):
        labels, patches = random.integers(0, len(photos), size), []
        for photo in (photos[label] for label in labels):
            y, x = (random.integers(0, side - 15) for side in photo.shape[:2])
            patches.append(photo[y : y + 16, x : x + 16])
        yield np.float32(patches), np.where(random.random(size) < 0.2, -1, labels)


def train(diffusion, steps=2000):
    model = Conditional(nnx.Rngs(0))
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 20, steps))

    @jax.jit
    def step(model, state, key, x0, labels):
        batch = js.noisy_batch(key, diffusion, x0)
        grads = jax.grad(lambda m: js.loss(m(batch.inputs, batch.t, labels), batch))(model)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(model, updates), state

    state = optimizer.init(model)
    for i, batch in enumerate(batches(steps)):
        model, state = step(model, state, jax.random.key(i), *batch)
    return model


def zero_snr():
    """Stable Diffusion's schedule rescaled, v prediction, guidance of 4 with rescaling."""
    diffusion = js.Diffusion.create(js.rescale_zero_terminal_snr(js.discrete.scaled_linear()), "v")
    denoiser = js.denoiser(diffusion, train(diffusion))
    return lambda n: denoiser.guided(4.0, jnp.arange(n) // 4 % 4, -1, rescale=0.7)


def flow():
    """Flow matching with SD3's shift and time, conditional and unguided."""
    diffusion = js.Diffusion.create(js.continuous.flow(3.0), "flow", time="sigma", time_scale=1000)
    model = train(diffusion)
    return lambda n: js.denoiser(diffusion, model, jnp.arange(n) // 4 % 4)
