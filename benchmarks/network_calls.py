"""How near the converged sample a fitted plan comes, beside diffusers and our stock solvers.

    python -m benchmarks.network_calls cifar --figure docs/images/tuned.png
    python -m benchmarks.network_calls zero_snr flow

The first needs torch and diffusers. Errors are over seeds that the fit did not see.
"""

import argparse
import functools
import itertools
import json
import warnings

import jax
import numpy as np

import jaxsched as js
from benchmarks import small_models
from benchmarks.timing import machine

CIFAR = "google/ddpm-cifar10-32"
UNSEEN_SEED = 1000  # Fits count their seeds from 1.
LONGEST_FIT = 10  # Only diffusers runs more calls than this.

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


def noise(seed, count, shape):
    return np.random.default_rng(seed).standard_normal((count, *shape), dtype=np.float32)


def rms(x, truth):
    return float(np.nan_to_num(np.sqrt(np.mean((np.asarray(x) - truth) ** 2)), nan=np.inf))


def show(calls, x, truth, label):
    median = np.median([rms(*pair) for pair in zip(np.asarray(x), truth, strict=True)])
    print(f"{calls:3} calls  RMS {rms(x, truth):.4f}  median {median:.4f}  {label}", flush=True)


def converged(denoiser, unseen, steps):
    """UniPC 3 on a grid that is even in angle, and so fine at every noise level."""
    schedule = denoiser.diffusion.schedule
    ends = schedule.at([schedule.last_time, 0.0])
    angles = np.arctan2(
        np.maximum(np.float64(ends.sigma), 1e-3) ** 0.5, np.float64(ends.alpha) ** 0.5
    )
    times = schedule.nearest_time(-4 * np.log(np.tan(np.linspace(*angles, steps))))
    plan = js.solvers.unipc(js.grids.from_times(schedule, np.unique(times)[::-1]), 3)
    return np.asarray(js.sample(denoiser, plan, unseen))


def fitted(denoiser_for, calls, unseen, truth, args):
    """Fit on each size of batch from each seed, and return the first one's samples."""
    results = []
    for size, seed in itertools.product(args.batch, range(1, args.fits + 1)):
        denoiser, batch = denoiser_for(size), noise(seed, size, unseen.shape[1:])
        plan, report = js.tune(
            denoiser, denoiser.diffusion.schedule, calls, batch, progress=False, report=True
        )
        results.append(np.asarray(js.sample(denoiser_for(len(unseen)), plan, unseen)))
        label = f"tune on {size} seeds, fit {seed}, {report.network_calls} calls to fit"
        show(calls, results[-1], truth, label + ("" if report.fitted else ", fell back to stock"))
    return results[0]


def best(calls, runs, truth, label):
    name = min(runs, key=lambda name: rms(runs[name], truth))
    show(calls, runs[name], truth, f"{label}, best of {len(runs)}: {name}")
    return runs[name]


def diffusers_runner(folder, unseen):
    import diffusers
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    unet = diffusers.UNet2DModel.from_pretrained(folder).to(device)
    config = json.loads((folder / "scheduler_config.json").read_bytes())
    setups = {"DDIM": (diffusers.DDIMScheduler, {"clip_sample": False})}
    for name in ("DPMSolver", "UniPC", "DEIS"):
        for order in (2, 3):
            for grid in ("default", "karras", "exponential"):
                options = {"solver_order": order} | (
                    {} if grid == "default" else {f"use_{grid}_sigmas": True}
                )
                setups[f"{name} {order}, {grid}"] = (
                    getattr(diffusers, f"{name}MultistepScheduler"),
                    options,
                )

    @torch.no_grad()
    def run(cls, options, calls):
        scheduler = cls.from_config(config, **options)
        scheduler.set_timesteps(calls)
        x = torch.from_numpy(unseen).permute(0, 3, 1, 2)
        for t in scheduler.timesteps:
            x = scheduler.step(unet(x.to(device), t).sample.cpu(), t, x).prev_sample
        return x.permute(0, 2, 3, 1).numpy()

    return lambda calls: {name: run(*setup, calls) for name, setup in setups.items()}


def cifar(args):
    folder = js.reference.fetch(args.checkpoint)
    # The checkpoint's DDPM config clips x0. The ODE that all these solvers follow does not.
    denoiser = js.denoiser(js.from_diffusers(folder).diffusion, js.reference.load_unet(folder))
    unseen = noise(UNSEEN_SEED, args.unseen, (32, 32, 3))
    truth, peers = converged(denoiser, unseen, args.converged), diffusers_runner(folder, unseen)
    rows = {}
    for calls in args.calls:
        rows[f"diffusers' best\n{calls} calls"] = best(calls, peers(calls), truth, "diffusers")
        if calls <= LONGEST_FIT:
            rows[f"tuned\n{calls} calls"] = fitted(lambda _: denoiser, calls, unseen, truth, args)
    if args.figure:
        draw({"converged": truth} | rows, args.figure)


def small(name, args):
    denoiser_for, unseen = (
        getattr(small_models, name)(),
        noise(UNSEEN_SEED, args.unseen, small_models.SHAPE),
    )
    denoiser = denoiser_for(len(unseen))
    truth = converged(denoiser, unseen, args.converged)
    for calls in sorted(calls for calls in args.calls if calls <= LONGEST_FIT):
        grids = {
            grid: getattr(js.grids, grid)(denoiser.diffusion.schedule, calls)
            for grid in STOCK_GRIDS
        }
        runs = {
            f"{solver}, {grid}": js.sample(denoiser, STOCK_SOLVERS[solver](grids[grid]), unseen)
            for solver in STOCK_SOLVERS
            for grid in grids
        }
        best(calls, runs, truth, "jaxsched stock")
        fitted(denoiser_for, calls, unseen, truth, args)


def draw(rows, path):
    from matplotlib.figure import Figure

    figure = Figure((9, 0.82 * len(rows)), layout="constrained")
    for axes, (label, images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        axes.imshow(np.clip(np.hstack(images[:10]) / 2 + 0.5, 0, 1), interpolation="nearest")
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(label, rotation=0, ha="right", va="center")
    figure.savefig(path, dpi=110, bbox_inches="tight")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+", choices=["cifar", "zero_snr", "flow"])
    parser.add_argument(
        "--calls",
        type=int,
        nargs="+",
        default=[20, 10, 5],
        help=f"plan lengths; above {LONGEST_FIT}, only diffusers runs",
    )
    parser.add_argument("--unseen", type=int, default=16, help="seeds to measure on")
    parser.add_argument("--fits", type=int, default=1, help="independent fits for each batch")
    parser.add_argument("--batch", type=int, nargs="+", default=[16], help="seeds to fit on")
    parser.add_argument("--converged", type=int, default=200, help="steps of the converged sample")
    parser.add_argument("--checkpoint", default=CIFAR, help="a folder that holds the CIFAR model")
    parser.add_argument("--figure", help="where to save the CIFAR samples, side by side")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print(machine())
    with jax.default_matmul_precision("highest"):
        for name in args.models:
            print(f"\n{name}, {args.unseen} unseen seeds")
            cifar(args) if name == "cifar" else small(name, args)


if __name__ == "__main__":
    main()
