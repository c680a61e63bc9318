"""A data-parallel train step and sampling, as one of several `jax.distributed` processes."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsched as js


def network(x, t, weights):
    return jnp.tanh(x @ weights) * t[:, None] / 1000


@jax.jit
def train_step(weights, diffusion, x0):
    batch = js.noisy_batch(jax.random.key(0), diffusion, x0)
    scale = js.weights.min_snr(diffusion, batch.level)
    return weights - jax.grad(lambda w: js.loss(network(batch.inputs, batch.t, w), batch, scale))(
        weights
    )


def main(port, count, index):
    jax.config.update("jax_platforms", "cpu")
    if count > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, count, index, coordinator_bind_address=address)
    layout = NamedSharding(jax.make_mesh((count,), ("batch",), (AxisType.Auto,)), P("batch"))
    data = np.random.default_rng(0).standard_normal((8, 3), dtype=np.float32)
    x0 = jax.make_array_from_callback(data.shape, layout, data.__getitem__)
    diffusion = js.Diffusion.create(js.rescale_zero_terminal_snr(js.discrete.scaled_linear()))
    weights = train_step(np.eye(3, dtype=np.float32), diffusion, x0)
    plan = js.solvers.dpmpp(js.grids.trailing(diffusion.schedule, 5), sde=True)
    samples = js.sample(js.denoiser(diffusion, network, weights), plan, x0, key=jax.random.key(1))
    own = np.asarray(samples.addressable_shards[0].data)
    print(json.dumps({"weights": np.asarray(weights).tolist(), "samples": own.tolist()}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
