"""How near the converged sample a fitted plan comes, beside diffusers and published methods.

    python -m benchmarks.network_calls cifar --plans benchmarks/plans --figure samples.png
    python -m benchmarks.network_calls mixer_epsilon mixer_zero_snr mixer_flow

The first needs torch, diffusers and transformers. Errors are over seeds that no fit saw. Results
are kept in ~/.cache/jaxsched; empty it after a change to the method.
"""

import argparse
import hashlib
import warnings
from pathlib import Path

import jax
import numpy as np

from benchmarks import baselines
from benchmarks.cache import cached
from benchmarks.problems import SMALL, Problem, errors, features, rms
from benchmarks.timing import machine

REFINED = {"seeds": 48, "max_calls": 150, "batch_size": 4, "gradient_steps": 60}
COMPARED = 7  # The length at which the costly methods also run on CIFAR.


def show(problem, calls, samples, label):
    own = problem.errors(samples)
    line = f"{calls:3} calls  RMS {rms(own):.4f}  median {np.median(own):.4f}"
    if problem.name == "cifar":
        pair = (
            cached(f"dinov2_{hashlib.md5(x.tobytes()).hexdigest()}", lambda x=x: features(x))
            for x in (samples, problem.converged)
        )
        line += f"  DINOv2 {np.linalg.norm(np.subtract(*pair), axis=1).mean():.3f}"
    print(f"{line}  {label}", flush=True)
    return samples


def show_fit(problem, calls, **options):
    plan, report, samples = problem.fit(calls, **options)
    said = "reported {:.4f} in [{:.4f}, {:.4f}]".format(report.error, *report.interval)
    return plan, show(problem, calls, samples, f"tune {options}, {said}")


def show_convergence(problem, hardest):
    """Three times the steps, on the first seeds and on those where a plan is farthest off."""
    some = np.append(range(4), 4 + np.argsort(problem.errors(hardest)[4:])[-4:])
    plan = problem.fine_plan(3 * problem.steps)
    finer = cached("cifar_finer", lambda: (some, problem.sample(plan, problem.unseen[some])))
    change = errors(finer[1], problem.converged[finer[0]])
    print(f"3 times the steps move the converged samples by {change.round(4)}")


def cifar(args):
    problem = Problem("cifar")
    rows = {"converged": problem.converged}
    for calls in (20, *args.calls):
        name, samples = baselines.diffusers_best(problem, calls, 3 if calls == 20 else 1)
        rows[f"diffusers' best\n{calls} calls"] = show(problem, calls, samples, name)
        if calls == 20:
            continue
        plan, samples = show_fit(problem, calls)
        rows[f"tuned\n{calls} calls"] = samples
        if calls == COMPARED:
            show_convergence(problem, samples)
            choice, _, samples = baselines.gits(problem, calls)
            show(problem, calls, samples, f"GITS {choice}")
            solver, samples = baselines.fitted_times(problem, calls)
            show(problem, calls, samples, f"fitted times, {solver}")
            show_fit(problem, calls, **REFINED | {"gradient_steps": 0})
            show_fit(problem, calls, **REFINED)
        if args.plans:
            plan.save(args.plans / f"cifar10_{calls}.npz", problem.diffusion)
    if args.figure:
        draw(rows, args.figure)


def small(name, args):
    problem = Problem(name)
    for calls in args.calls:
        label, samples = baselines.stock(problem, calls)
        show(problem, calls, samples, label)
        for seed in (1, 2, 3):
            show_fit(problem, calls, seed=seed)
        show_fit(problem, calls, max_calls=100)
        show_fit(problem, calls, **REFINED)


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
    parser.add_argument("models", nargs="+", choices=["cifar", *SMALL])
    parser.add_argument("--calls", type=int, nargs="+", default=[10, 7, 5], help="plan lengths")
    parser.add_argument("--plans", type=Path, help="a folder for the default CIFAR fits")
    parser.add_argument("--figure", help="where to save the CIFAR samples, side by side")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print(machine())
    with jax.default_matmul_precision("highest"):
        for name in args.models:
            print(f"\n{name}")
            cifar(args) if name == "cifar" else small(name, args)


if __name__ == "__main__":
    main()
