"""What each stage of `tune` earns: the error without it, over the error with it, at 7 calls.

python -m benchmarks.ablation mixer_epsilon mixer_zero_snr mixer_flow --fits 3
python -m benchmarks.ablation cifar --cheap
"""

import argparse
import contextlib
from unittest import mock

import numpy as np

from benchmarks.problems import SMALL, Problem, rms
from jaxsched.tuning import choice, search, settings
from jaxsched.tuning.regression import OFFSET, POSITION, SCALE

SEARCH, MOVES = "no Levenberg-Marquardt", "no moves along the estimates"
CHANGES = {
    "even levels": (choice, "candidates", lambda *args: [choice.spaced(*args, np.zeros(1))]),
    SEARCH: (search, "columns", list),
    MOVES: (search, "columns", lambda: [SCALE, OFFSET, POSITION]),
    "no free first step": (settings, "FIRST_STEP", 0.0),
    "no bend": (settings, "BEND", 0.0),
    "history of 2": (settings, "HISTORY", 2),
    "history of 9": (settings, "HISTORY", 9),
}


def measure(problem, args, *changes):
    """The geometric means, over independent fits, of the RMS error and of the median."""
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*CHANGES[change]))
        label = ", ".join(changes) or "tune"
        fits = (problem.fit(7, seed=seed + 1, label=label) for seed in range(args.fits))
        runs = [problem.errors(fit[2]) for fit in fits]
    return np.exp(np.log([(rms(run), np.median(run)) for run in runs]).mean(axis=0))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+", choices=["cifar", *SMALL])
    parser.add_argument("--fits", type=int, default=1, help="independent fits of each variant")
    parser.add_argument(
        "--cheap", action="store_true", help="64 seeds, and the others without Levenberg-Marquardt"
    )
    args = parser.parse_args()
    for problem in map(Problem, args.models):
        shared = [SEARCH] if args.cheap else []
        if args.cheap:
            problem.shorten(64)
        whole = measure(problem, args)
        print(f"\n{problem.name}: RMS {whole[0]:.4f}, median {whole[1]:.4f}")
        for change in CHANGES:
            if change == SEARCH:
                ratios = measure(problem, args, change) / whole
            elif change == MOVES and args.cheap:
                continue
            else:
                ratios = measure(problem, args, *shared, change) / measure(problem, args, *shared)
            print("{:.2f} ({:.2f})  {}".format(*ratios, change), flush=True)


if __name__ == "__main__":
    main()
