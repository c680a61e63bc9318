"""The models that plans are fitted to, their converged samples, and distances from those."""

import functools

import jax
import numpy as np

import jaxsched as js
from benchmarks import small_models
from benchmarks.cache import cached

CIFAR = "google/ddpm-cifar10-32"
SMALL = tuple(small_models.MODELS)
UNSEEN_SEED = 1000  # Fits count their seeds from 1.
CHUNK = 16


class Problem:
    """A model, with noise that no fit sees. ``denoiser(n)`` is conditioned for a batch of n."""

    def __init__(self, name):
        self.name = name
        if name == "cifar":
            self.network, self.shape = js.reference.load_unet(CIFAR), (32, 32, 3)
            # The checkpoint's DDPM config clips x0. The ODE that all these solvers follow does not.
            plain = js.denoiser(js.from_diffusers(CIFAR).diffusion, self.network)
            self.denoiser, count, self.steps = lambda _: plain, 128, 64
        else:
            self.denoiser, self.shape = small_models.MODELS[name](), small_models.SHAPE
            count, self.steps = 256, 200
        self._chunk = self.denoiser(CHUNK)
        self.diffusion = self._chunk.diffusion
        self.schedule, self.unseen = self.diffusion.schedule, self.noise(UNSEEN_SEED, count)

    def shorten(self, count):
        """Keep only the first of the unseen seeds."""
        self.converged, self.unseen = self.converged[:count], self.unseen[:count]

    def noise(self, seed, count):
        return np.random.default_rng(seed).standard_normal((count, *self.shape), dtype=np.float32)

    def sample(self, plan, noise=None):
        """Step by step, so that all plans share one compiled network. Labels repeat by chunk."""

        def run(chunk):
            state = plan.init(chunk)
            for _ in range(plan.num_calls):
                state = plan.step(state, _denoise(self._chunk, state.x, plan.level(state)))
            return state.x

        noise = self.unseen if noise is None else noise
        return np.concatenate(list(map(run, np.split(noise, range(CHUNK, len(noise), CHUNK)))))

    def fine_plan(self, steps):
        """UniPC 3 on a grid that is even in angle, and so fine at every noise level."""
        ends = self.schedule.at([self.schedule.last_time, 0.0])
        sigma, alpha = np.maximum(np.float64(ends.sigma), 1e-3), np.float64(ends.alpha)
        angles = np.linspace(*np.arctan2(sigma**0.5, alpha**0.5), steps)
        times = self.schedule.nearest_time(-4 * np.log(np.tan(angles)))
        return js.solvers.unipc(js.grids.from_times(self.schedule, np.unique(times)[::-1]), 3)

    @functools.cached_property
    def converged(self):
        key = f"{self.name}_converged_{self.steps}_{len(self.unseen)}"
        return cached(key, lambda: self.sample(self.fine_plan(self.steps)))

    def fit(self, calls, seeds=16, seed=1, label="tune", **options):
        """The plan, its report and its samples."""

        def compute():
            noise, quiet = self.noise(seed, seeds), {"progress": False, "report": True}
            fit = js.tune(self.denoiser(seeds), self.schedule, calls, noise, **quiet, **options)
            return jax.device_get(fit[0]), fit[1], self.sample(fit[0])

        settings = "".join(f"_{name}{value}" for name, value in options.items())
        key = f"{self.name}_{label}_{calls}_{seeds}_{seed}_{len(self.unseen)}{settings}"
        return cached(key, compute)

    def errors(self, samples):
        """Each sample's RMS distance from the converged one."""
        return errors(samples, self.converged[: len(samples)])


@jax.jit
def _denoise(denoiser, x, level):
    return denoiser(x, level)


def errors(samples, truth):
    rows = np.float64(samples - truth).reshape(len(truth), -1)
    return np.nan_to_num(np.sqrt(np.mean(rows**2, axis=1)), nan=np.inf)


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def features(images):
    """The unit class token of DINOv2 (Oquab et al. 2023, arXiv 2304.07193), at 224 pixels."""
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    pixels = (np.clip(images, -1, 1) / 2 + 0.5 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    tokens = []
    with torch.no_grad():
        for chunk in torch.from_numpy(np.float32(pixels)).permute(0, 3, 1, 2).split(CHUNK):
            large = torch.nn.functional.interpolate(chunk, 224, mode="bicubic")
            tokens.append(torch.nn.functional.normalize(model(large).pooler_output))
    return torch.cat(tokens).numpy()
