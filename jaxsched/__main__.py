"""Rescale a checkpoint's noise schedule to zero terminal SNR, and show what changes."""

import argparse
import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

import jaxsched as js
from jaxsched._files import write_whole
from jaxsched.schedules.continuous import EDM

_STABLE_DIFFUSION = {
    "_class_name": "DDIMScheduler",
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "steps_offset": 1,
    "set_alpha_to_one": False,
    "clip_sample": False,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    parser = argparse.ArgumentParser(prog="jaxsched", description=__doc__)
    parser.add_argument(
        "config",
        nargs="?",
        help="a diffusers scheduler_config.json or its folder (default: Stable Diffusion's)",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="write the rescaled betas, alpha_bars and snr to a .json or .npz file",
    )
    parser.add_argument("--force", action="store_true", help="replace files that exist")
    args = parser.parse_args(argv)
    try:
        with jax.enable_x64(True):
            _run(args)
    except (OSError, ValueError) as error:
        print(f"jaxsched: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    return 0


def _run(args: argparse.Namespace) -> None:
    if args.output and args.output.exists() and not args.force:
        raise FileExistsError(f"{args.output} exists. Choose another name, or pass --force.")
    config = js.from_diffusers(_STABLE_DIFFUSION if args.config is None else args.config)
    before = config.schedule
    schedules = {"before": before}
    if not isinstance(before, EDM):
        schedules["after"] = js.rescale_zero_terminal_snr(before)
    if args.output:
        write_whole(args.output, _encoded(schedules.get("after", before), args.output))

    kind = f"{before.num_steps} steps" if isinstance(before, js.ScheduleState) else "continuous"
    print(f"{args.config or 'Stable Diffusion'} ({kind})\n")
    print(_table(schedules))
    if "after" not in schedules:
        print("\nAn EDM schedule cannot be rescaled: its alpha is always 1.")
    if args.output:
        print(f"\nWrote {args.output}")


def _table(schedules: dict[str, js.Schedule]) -> str:
    rows = [["", "first SNR", "last SNR", "last alpha"]]
    for name, schedule in schedules.items():
        first, last = schedule.at(0), schedule.at(schedule.last_time)
        rows.append([name, *(f"{value:.4g}" for value in (first.snr, last.snr, last.alpha))])
    lines = zip(*rows, strict=True)
    return "\n".join(f"{label:12}{''.join(f'{x:>12}' for x in rest)}" for label, *rest in lines)


def _encoded(schedule: js.Schedule, path: Path) -> bytes:
    if not isinstance(schedule, js.ScheduleState):
        raise ValueError("This schedule is continuous, so it has no betas for --output to write.")
    betas, alpha_bars, snr = map(np.asarray, (schedule.betas, schedule.alpha_bars, schedule.snr))
    if path.suffix.lower() == ".json":
        lists = {"betas": betas.tolist(), "alpha_bars": alpha_bars.tolist(), "snr": snr.tolist()}
        return json.dumps(lists).encode() + b"\n"
    if path.suffix.lower() == ".npz":
        content = io.BytesIO()
        np.savez(content, betas=betas, alpha_bars=alpha_bars, snr=snr)
        return content.getvalue()
    raise ValueError(f"{path} must end in .json or .npz.")


if __name__ == "__main__":
    sys.exit(main())
