"""Import two versions of diffusers into one process."""

import importlib
import sys


def flax_scheduler(folder):
    """DPM-Solver++ of diffusers 0.39, the last release with Flax, installed in ``folder``."""
    sys.path.insert(0, str(folder))
    try:
        diffusers = importlib.import_module("diffusers")
        diffusers.logging.set_verbosity_error()
        scheduler = diffusers.FlaxDPMSolverMultistepScheduler
    finally:
        sys.path.pop(0)
    for name in [name for name in sys.modules if name.partition(".")[0] == "diffusers"]:
        del sys.modules[name]
    return scheduler
