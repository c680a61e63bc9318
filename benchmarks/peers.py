"""Import two versions of diffusers into one process."""

import importlib
import logging
import sys


def flax_scheduler(folder):
    """DPM-Solver++ of diffusers 0.39, the last release with Flax, installed in ``folder``."""
    sys.path.insert(0, str(folder))
    try:
        diffusers = importlib.import_module("diffusers")
        scheduler = diffusers.FlaxDPMSolverMultistepScheduler
    finally:
        sys.path.pop(0)
    for name in [name for name in sys.modules if name.partition(".")[0] == "diffusers"]:
        del sys.modules[name]
    logging.disable(logging.WARNING)  # Each Flax scheduler announces its removal.
    return scheduler
