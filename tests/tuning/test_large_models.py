"""What a real model needs: small batches, pytrees, state, images, other frameworks, a stop."""

import itertools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsched as js
from jaxsched.denoising.adapters import Examples
from tests.common import normal
from tests.tuning.models import fine, guided, rms, tune

FLOW = js.continuous.flow()


def x0_diffusion():
    return js.Diffusion.create(FLOW, "x0")


def network(x, t, centre, xp=jnp):
    """The denoiser of Gaussian data around ``centre``, with a mild bend."""
    alpha, sigma = 1 - t[:, None], t[:, None]
    variance = np.geomspace(4, 0.01, x.shape[1], dtype=x.dtype)[None]
    x0 = alpha * variance * (x - alpha * centre) / (alpha**2 * variance + sigma**2)
    return centre + x0 + 0.3 * sigma * xp.tanh(x0)


def agree(denoiser, noise, first, second):
    """Two fits are the same if their samples differ by little of their error."""
    samples = (js.sample(denoiser, plan, noise) for plan, _ in (first, second))
    assert first[1].fitted and second[1].fitted
    assert rms(np.subtract(*samples)) < 0.05 * first[1].error


@pytest.mark.parametrize("batch_size", [1, 3])
def test_batch_size_splits_the_conditioning(batch_size):
    sizes = set()

    def conditional(x, t, weights, extra, centre):
        sizes.add(len(x))
        assert weights["bias"].shape == (8,)
        return network(x, t, centre + extra["shift"]) + weights["bias"][None] @ weights["kernel"]

    weights = {
        "bias": 0.01 * normal(1, 8),
        "kernel": normal(2, 8, 1)[:, :1],
        "unused": normal(3, 5),
    }
    denoiser = js.denoiser(x0_diffusion(), conditional, weights, {"shift": normal(4, 8, 1)})
    denoiser = denoiser.guided(jnp.linspace(1, 2, 8), normal(5, 8, 16), 0.0, together=False)
    noise = normal(0, 8, 16)
    split = tune(denoiser.clipped(4.0), FLOW, 4, noise, max_calls=70, batch_size=batch_size)
    assert max(sizes) == batch_size
    agree(
        denoiser.clipped(4.0),
        noise,
        split,
        tune(denoiser.clipped(4.0), FLOW, 4, noise, max_calls=70),
    )


@settings(max_examples=4)
@given(st.sampled_from([2, 4]), st.integers(0, 99))
def test_any_examples_get_what_they_would_in_the_whole_batch(size, seed):
    denoiser = js.denoiser(
        x0_diffusion(), lambda x, t, c, gain: gain * network(x, t, c), gain=normal(1, size, 1)
    )
    denoiser = denoiser.guided(normal(2, size), normal(3, size, 3), 0.0, interval=(0.2, 0.9))
    x, level = normal(4, size, 3), FLOW.at(0.5)
    examples = np.random.default_rng(seed).integers(0, size, 1 + seed % 2)
    some = Examples(denoiser, examples, size)
    estimate, _ = some.step(some.init(x[examples]), x[examples], js.Step(jnp.uint32(0), level))
    np.testing.assert_allclose(estimate.x0, denoiser(x, level)[examples], atol=1e-5)


def test_guidance_does_not_double_the_batch_size():
    sizes = set()
    denoiser = js.denoiser(x0_diffusion(), lambda x, t, c: sizes.add(len(x)) or network(x, t, c))
    tune(denoiser.guided(2.0, normal(1, 2, 16), 0.0), FLOW, 1, normal(0, 2, 16), batch_size=2)
    assert sizes == {2}


def test_conditioning_in_a_closure_is_named_as_the_cause():
    centre = normal(1, 8, 16)
    denoiser = js.denoiser(x0_diffusion(), lambda x, t: network(x, t, centre))
    with pytest.raises((TypeError, ValueError), match="closes over"):
        tune(denoiser, FLOW, 4, normal(0, 8, 16), batch_size=2)


def test_a_pytree_fits_as_its_concatenation_does():
    def both(x, t):
        whole = network(jnp.hstack([x["audio"], x["video"].reshape(-1, 12)]), t, 0.2)
        return {"audio": whole[:, :4], "video": whole[:, 4:].reshape(-1, 3, 4)}

    noise, flat = normal(0, 8, 16), js.denoiser(x0_diffusion(), network, 0.2)
    tree = {"audio": noise[:, :4], "video": noise[:, 4:].reshape(-1, 3, 4)}
    options = {"max_calls": 70, "batch_size": 4, "gradient_steps": 40}
    stateful = js.denoiser(x0_diffusion(), lambda x, t, state: (both(x, t), state + 1)).stateful(0)
    fit, plain = tune(stateful, FLOW, 4, tree, **options), tune(flat, FLOW, 4, noise, max_calls=70)
    assert fit[1].stock_error == pytest.approx(plain[1].stock_error, rel=1e-3)
    miss = js.sample(flat, fit[0], noise) - js.sample(flat, fine(FLOW), noise)
    assert rms(miss[1::4]) == pytest.approx(fit[1].error, rel=0.1)
    assert fit[1].error < plain[1].error


def remembering(x, t, state):
    """Its data lies around the signs of the first x that it saw."""
    signs = jnp.where(state == 0, jnp.sign(x), state)
    return network(x, t, 0.5 * signs), signs


class Remembering(nnx.Module):
    def __init__(self):
        self.signs = nnx.Cache(jnp.zeros((8, 16)))

    def __call__(self, x, t):
        output, self.signs[...] = remembering(x, t, self.signs[...])
        return output


@pytest.mark.parametrize("kind", ["explicit", "nnx"])
def test_state_is_carried_as_in_sampling(kind):
    explicit = js.denoiser(x0_diffusion(), remembering).stateful(jnp.zeros((8, 16)))
    denoiser = explicit if kind == "explicit" else js.denoiser(x0_diffusion(), Remembering())
    noise = normal(0, 8, 16)
    plan, report = tune(denoiser, FLOW, 5, noise, max_calls=80, batch_size=4)
    miss = js.sample(denoiser, plan, noise) - js.sample(denoiser, fine(FLOW), noise)
    assert report.fitted
    assert rms(miss[1::4]) == pytest.approx(report.error, abs=report.stock_error / 20)


@pytest.mark.parametrize("schedule", [js.continuous.flow, js.discrete.scaled_linear])
def test_image_to_image(schedule):
    denoise, schedule = guided(), schedule()
    plan, _ = tune(
        denoise,
        schedule,
        4,
        normal(0, 16, 256),
        image=0.2 * normal(1, 16, 256),
        strength=0.5,
        max_calls=80,
    )
    stock = js.solvers.unipc(js.grids.tail(js.grids.trailing(schedule, 8), 0.5))
    converged = js.solvers.unipc(js.grids.tail(js.grids.trailing(schedule, 1000), 0.5))
    noise, image = normal(2, 16, 256), 0.2 * normal(3, 16, 256)
    ours, theirs, truth = (
        js.sample(denoise, p, noise, image=image) for p in (plan, stock, converged)
    )
    assert rms(ours - truth) < rms(theirs - truth) / 2
    with pytest.raises(ValueError, match="Pass image="):
        js.sample(denoise, plan, noise)


def test_a_network_outside_jax_gets_numpy_arrays():
    def foreign(x, t, centre):
        if not all(isinstance(v, np.ndarray) and v.flags.writeable for v in (x, t, centre)):
            raise RuntimeError("Expected NumPy arrays.")
        assert len(x) <= 4
        return network(x, t, centre, np)

    noise = normal(0, 8, 16)
    theirs, ours = (
        js.denoiser(x0_diffusion(), f).guided(1.5, normal(1, 8, 16), 0.0)
        for f in (foreign, network)
    )
    fits = (tune(d, FLOW, 3, noise, max_calls=50, batch_size=4) for d in (theirs, ours))
    agree(ours, noise, *fits)
    with pytest.raises(ValueError, match="that JAX can trace"):
        tune(theirs, FLOW, 3, noise, gradient_steps=1)


def stopping_at(call, error):
    """A plain function on NumPy arrays."""
    calls = itertools.count()

    def denoise(x, level):
        x0 = network(np.asarray(x), np.full(len(x), level.sigma), 0.2, np)
        if next(calls) == call:
            raise error
        return x0

    return denoise


def test_an_interrupted_fit_keeps_its_best_plan(tmp_path):
    noise, path = normal(0, 8, 16), tmp_path / "best.npz"
    with pytest.warns(UserWarning, match="interrupted"):
        plan, report = tune(stopping_at(130, KeyboardInterrupt), FLOW, 4, noise)
    assert (report.interrupted, report.fitted, report.network_calls) == (True, True, 130)
    assert report.error < report.stock_error / 2
    with pytest.raises(MemoryError):
        tune(stopping_at(130, MemoryError), FLOW, 4, noise, checkpoint=path)
    np.testing.assert_array_equal(js.Plan.load(path).weights, plan.weights)
    with pytest.raises(FileExistsError, match="Choose another name"):
        tune(stopping_at(0, MemoryError), FLOW, 4, noise, checkpoint=path)
    with pytest.raises(FileNotFoundError, match="not a folder"):
        tune(stopping_at(0, MemoryError), FLOW, 4, noise, checkpoint=tmp_path / "no" / "best.npz")
    with pytest.raises(KeyboardInterrupt):  # There is no plan yet.
        tune(stopping_at(5, KeyboardInterrupt), FLOW, 4, noise)


def test_sampling_takes_at_most_twice_the_memory_of_unipc():
    denoiser = js.denoiser(x0_diffusion(), network, 0.2)

    def memory(plan):
        large = jax.ShapeDtypeStruct((8, 2**16), "float32")
        compiled = jax.jit(lambda z: js.sample(denoiser, plan, z)).lower(large).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    plan, report = tune(denoiser, FLOW, 10, normal(0, 8, 16), max_calls=120)
    assert report.fitted
    assert memory(plan) <= 2 * memory(js.solvers.unipc(js.grids.trailing(FLOW, 10)))


@pytest.mark.lenient
def test_the_manuals_pytorch_loop(tmp_path, monkeypatch):
    torch, diffusers = pytest.importorskip("torch"), pytest.importorskip("diffusers")
    page = (Path(__file__).parents[2] / "docs" / "tuning.md").read_text("utf-8")
    first, *_, last = re.findall(r"^```py(?:thon)?\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    kinds = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(
        block_out_channels=[8], norm_num_groups=4, add_attention=False, **kinds
    )
    monkeypatch.chdir(tmp_path)
    unet.save_pretrained(folder := "google/ddpm-cifar10-32")  # A small stand-in.
    diffusers.DDPMScheduler().save_pretrained(folder)
    names = {}
    exec(first + last, names)
    denoiser = js.denoiser(names["diffusion"], js.reference.load_unet(folder))
    noise, images = (names[name].permute(0, 2, 3, 1).numpy() for name in ("z", "images"))
    wanted = js.sample(denoiser, js.Plan.load("cifar.npz"), noise)
    assert rms(images - wanted) < 1e-3 * rms(wanted)
