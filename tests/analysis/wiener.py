"""A Wiener denoiser on photographs, as an oracle for the input-scale rule.

It works on Fourier coefficients and noisy images, and shares nothing with the rule's block sums.
``python -m tests.analysis.wiener`` prints the table of docs/diagnose.md.
"""

import functools
import itertools

import numpy as np
from scipy.optimize import brentq
from skimage import color, data, transform

import jaxsched as js

# These ship inside the scikit-image wheel, so nothing is downloaded.
SETS = {
    "scenes": ("astronaut", "camera", "chelsea", "coffee", "coins", "rocket"),
    "textures": ("brick", "grass", "gravel"),
}
SIZES = ((32, 64), (32, 128), (32, 256), (64, 128), (64, 256))
GAMMAS = (0.1, 0.3, 0.5, 0.7, 0.9)


@functools.cache
def photographs(kind, side):
    """Grey centre squares in [-1, 1], averaged down to this side."""
    if side < 256:
        return transform.downscale_local_mean(photographs(kind, 256), (1, 256 // side, 256 // side))
    images = []
    for name in SETS[kind]:
        image = getattr(data, name)() / 255
        image = color.rgb2gray(image) if image.ndim == 3 else image
        short = min(image.shape)
        top, left = ((n - short) // 2 for n in image.shape)
        square = image[top : top + short, left : left + short]
        images.append(transform.resize_local_mean(square, (side, side)))
    return 2 * np.stack(images) - 1


@functools.cache
def _spectra(kind, side):
    """The photographs' coefficients, some noise's, and the mean power on each ring."""
    images = photographs(kind, side) - photographs(kind, side).mean()
    noise = np.random.default_rng(0).normal(size=images.shape)
    clean, noise = (np.fft.fft2(x, norm="ortho") for x in (images, noise))
    frequency = np.fft.fftfreq(side, 1 / side)
    ring = np.hypot(frequency[:, None], frequency).round().astype(int)
    power = np.bincount(ring.ravel(), (abs(clean) ** 2).mean(0).ravel()) / np.bincount(ring.ravel())
    return clean, noise, power[ring]


def error(kind, side, b):
    """The share of the variance that the denoiser fails to recover, averaged over the levels."""
    clean, noise, power = _spectra(kind, side)
    total = 0.0
    for gamma in GAMMAS:
        alpha, sigma = b * np.sqrt(gamma), np.sqrt(1 - gamma)
        estimate = alpha * power / (alpha**2 * power + sigma**2) * (alpha * clean + sigma * noise)
        total += np.sum(abs(estimate - clean) ** 2) / np.sum(abs(clean) ** 2)
    return total / len(GAMMAS)


def best_scale(kind, side, reference):
    """The b at which the error is that of the reference size."""
    wanted = error(kind, reference, 1.0)
    return brentq(lambda b: error(kind, side, b) - wanted, 0.02, 2.0, xtol=1e-3)


if __name__ == "__main__":
    for kind, (reference, side) in itertools.product(SETS, SIZES):
        b = js.matching_input_scale(photographs(kind, side), reference)
        scales = reference / side, b, best_scale(kind, side, reference)
        errors = error(kind, reference, 1.0), error(kind, side, 1.0), error(kind, side, b)
        cells = [kind, reference, side, *(f"{x:.3f}" for x in (*scales, *errors))]
        print("|", " | ".join(map(str, cells)), "|")
