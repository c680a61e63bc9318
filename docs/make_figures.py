"""Draw the figures of docs/images: ``python docs/make_figures.py``."""

from pathlib import Path

import jax
import numpy as np
import skimage
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

import jaxsched as js

BEFORE = js.discrete.scaled_linear()
AFTER = js.rescale_zero_terminal_snr(BEFORE)
PHOTOGRAPH = skimage.data.astronaut() / 127.5 - 1


def zero_snr():
    figure = Figure(figsize=(9.6, 2.8), layout="constrained")
    curves, *panels = figure.subplots(1, 4, width_ratios=[1.55, 1, 1, 1])
    schedules = {"Stable Diffusion": BEFORE, "rescaled": AFTER}
    js.plots.log_snr(schedules, curves)
    curves.spines[["top", "right"]].set_visible(False)

    panels[0].imshow((PHOTOGRAPH + 1) / 2)
    panels[0].set_title("a training image", fontsize="medium")
    noise = jax.random.normal(jax.random.key(0), PHOTOGRAPH.shape)
    for i, (ax, (name, schedule)) in enumerate(zip(panels[1:], schedules.items(), strict=True)):
        last = schedule.at(999)
        blurred = gaussian_filter(np.asarray(js.add_noise(last, PHOTOGRAPH, noise)), (12, 12, 0))
        ax.imshow(np.clip(0.5 + 6 * blurred, 0, 1))
        ax.set_title(f"{name}\nlast SNR {last.snr:.4g}", fontsize="medium", color=f"C{i}")
        ax.set_xlabel("last step, blurred and amplified", fontsize="small")
    for ax in panels:
        ax.set(xticks=[], yticks=[])
    return figure


def overview():
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    schedules = {"Stable Diffusion": BEFORE, "rescaled": AFTER, "flow": js.continuous.flow()}
    js.plots.overview(schedules, figure.subplots(1, 3))
    return figure


def grids_and_weights():
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    grids = {"trailing": js.grids.trailing(AFTER, 8), "karras": js.grids.karras(AFTER, 8)}
    js.plots.grid(AFTER, grids, left)
    js.plots.weights(js.Diffusion.create(AFTER, "v"), ax=right)
    return figure


def noising():
    figure = Figure(figsize=(10, 2.2), layout="constrained")
    js.plots.noising(AFTER, PHOTOGRAPH[::4, ::4], axes=figure.subplots(1, 6))
    return figure


if __name__ == "__main__":
    for draw in (zero_snr, overview, grids_and_weights, noising):
        path = Path(__file__).parent / "images" / f"{draw.__name__}.png"
        draw().savefig(path, dpi=110, bbox_inches="tight")
