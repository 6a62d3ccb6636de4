"""One process of a sharded run, which saves what it found as JSON.

Arguments: the devices of this process, a folder, and for several processes the
coordinator's address, their number and this one's index.
"""

import gc
import json
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

gc.disable()  # The run is short, and nearly all that tracing makes is kept.
devices, folder, *cluster = sys.argv[1:]
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", int(devices))
if cluster:
    address, count, index = cluster
    jax.distributed.initialize(
        address,
        int(count),
        int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )

import curvax as cx  # noqa: E402
from examples import networks  # noqa: E402
from tests.races import racing_collectives  # noqa: E402

RANK, STEPS = 256, 7
# 9,751 unknowns, which no number of devices here divides.
params = networks.init_mlp(jax.random.key(0), [2, 125, 75, 1])
params[-1] = params[-1][0], jnp.zeros(())
mesh = jax.make_mesh((jax.device_count(),), ("points",), (AxisType.Auto,))
solver = cx.HFNGD(policy=cx.SketchPolicy(RANK), memory=2**30)


def residuals(params, args):
    interior, boundary = args
    *_, laplacian = jax.vmap(networks.forward_laplacian, (None, 0))(params, interior)
    return laplacian - 1, jax.vmap(networks.mlp, (None, 0))(params, boundary)


def points(key):
    interior = jax.random.uniform(key, (256, 2), minval=-0.7, maxval=0.7)
    angle = jnp.arange(32.0) * jnp.pi / 16
    return jax.device_get((interior, jnp.stack([jnp.cos(angle), jnp.sin(angle)], 1)))


def train(args, steps):
    return cx.train(
        residuals,
        solver,
        params,
        args,
        max_steps=steps,
        seconds=600,
        resample=points,
        resample_every=3,
        checkpoint=Path(folder) / "run",
        progress=False,
    )


args = jax.device_put(
    points(jax.random.key(1)), NamedSharding(mesh, PartitionSpec("points"))
)
train(args, STEPS - 2)
run = train(args, STEPS)
found = {
    "losses": run.history["loss"],
    "value": np.concatenate([np.ravel(x) for x in jax.tree.leaves(run.value)]).tolist(),
}
if jax.local_device_count() > 1:
    first_draw = points(jax.random.fold_in(jax.random.key(0), 0))
    args = jax.device_put(first_draw, args[0].sharding)
    bare = jax.jit(
        lambda y, args: optx.least_squares(
            residuals, solver, y, args, max_steps=3, throw=False
        ).stats["loss"]
    )
    compiled = bare.lower(params, args).compile()
    shapes = re.findall(r"f64\[([\d,]+)\]", compiled.as_text())
    largest = max(np.prod([int(n) for n in shape.split(",")]) for shape in set(shapes))
    found["largest_over_sketch"] = largest / (RANK * len(found["value"]))
    found["races"] = racing_collectives(compiled)
    found["bare_loss"] = float(compiled(params, args))
    closed = optx.least_squares(
        lambda y, _: residuals(y, args), solver, params, max_steps=3, throw=False
    )
    found["closed_loss"] = float(closed.stats["loss"])
(Path(folder) / f"{jax.process_index()}.json").write_text(json.dumps(found))
