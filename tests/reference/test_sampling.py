"""The pretrained CIFAR-10 checkpoint, from its config to its images."""

from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import jaxsched as js
from jaxsched.reference.__main__ import main


@pytest.fixture(scope="module")
def folder():
    try:
        return js.reference.fetch("google/ddpm-cifar10-32")
    except OSError as error:
        pytest.skip(str(error))


@pytest.mark.slow
def test_dpm_solver_gives_the_images_of_diffusers(folder):
    recorded = np.load(Path(__file__).with_name("unet_outputs.npz"))
    config = js.from_diffusers(folder, scheduler="DPMSolverMultistep")
    noise = np.random.default_rng(0).standard_normal((2, 32, 32, 3), dtype=np.float32)
    with jax.default_matmul_precision("highest"):
        images = js.sample(config.denoiser(js.reference.load_unet(folder)), config.plan(20), noise)
    np.testing.assert_allclose(images, recorded["dpmpp20"], atol=1e-3)


def kept_plan(calls, config):
    path = Path(__file__).parents[2] / "benchmarks" / "plans" / f"cifar10_{calls}.npz"
    return js.Plan.load(path, config.diffusion)


@pytest.mark.parametrize("calls", [5, 7, 10])
def test_the_kept_plans_are_for_this_checkpoint(folder, calls):
    assert kept_plan(calls, js.from_diffusers(folder)).num_calls == calls


@pytest.mark.slow
def test_a_kept_plan_of_7_is_nearer_to_diffusers_20_than_its_own_7_is(folder):
    recorded = np.load(Path(__file__).with_name("unet_outputs.npz"))["dpmpp20"]
    config = js.from_diffusers(folder, scheduler="DPMSolverMultistep")
    denoiser = config.denoiser(js.reference.load_unet(folder))
    noise = np.random.default_rng(0).standard_normal((2, 32, 32, 3), dtype=np.float32)
    fitted, stock = (
        np.linalg.norm(js.sample(denoiser, plan, noise) - recorded)
        for plan in (kept_plan(7, config), config.plan(7))
    )
    assert fitted < stock / 2


@pytest.mark.slow
def test_the_command_writes_a_png_and_overwrites_nothing(folder, tmp_path, capfd):
    path = tmp_path / "samples.png"
    arguments = [str(path), "--model", str(folder), "--images", "3", "--steps", "3"]
    assert main(arguments) == 0
    assert "3/3" in capfd.readouterr().err
    written = path.read_bytes()
    with Image.open(path) as image:
        assert image.size == (68, 68)
        assert np.asarray(image)[1:33, 1:33].std() > 3
    assert main(arguments) == 1
    assert "--force" in capfd.readouterr().err
    assert path.read_bytes() == written
