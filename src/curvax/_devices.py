"""The devices that a computation runs on: their memory, and sharding across them."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import psutil
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree


def default_memory() -> int:
    """Three quarters of what JAX may take on an accelerator, or half of the host's."""
    device = jax.local_devices()[0]
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return 3 * limit // 4 if limit else psutil.virtual_memory().total // 2


class Devices:
    """The mesh that the arrays of a pytree are on. Most often it is one device."""

    def __init__(self, tree: PyTree):
        arrays = filter(eqx.is_array, jax.tree.leaves(tree))
        meshes = (jax.typeof(array).sharding.mesh for array in arrays)
        self.mesh: AbstractMesh | None = next((m for m in meshes if m.size > 1), None)
        self.count = self.mesh.size if self.mesh else 1
        if self.mesh and self.mesh.explicit_axes:
            raise ValueError(
                f"The mesh's axes {self.mesh.explicit_axes} are explicit, and curvax "
                "leaves the layout to the compiler. Make the mesh with "
                "`axis_types=(jax.sharding.AxisType.Auto, ...)`."
            )
        # Inside `shard_map` every device has a problem of its own.
        if self.mesh and self.mesh.manual_axes:
            self.mesh, self.count = None, 1

    def _constrain(self, x: Array, *spec: tuple[str, ...] | None) -> Array:
        assert self.mesh
        sharding = NamedSharding(self.mesh, PartitionSpec(*spec))
        return jax.lax.with_sharding_constraint(x, sharding)

    def split(self, x: Array, axis: int) -> Array:
        """`x` with one axis divided among the devices."""
        if not self.mesh:
            return x
        return self._constrain(x, *[None] * (axis % x.ndim), self.mesh.axis_names)

    def replicate(self, tree: PyTree[Array]) -> PyTree[Array]:
        """`tree`, whole on every device."""
        return jax.tree.map(self._constrain, tree) if self.mesh else tree

    def gather(self, x: Float[Array, " n"]) -> Float[Array, " n"]:
        """`x`, computed in parts and then joined, so that its inputs stay apart."""
        return self.replicate(self.split(x, 0))

    def after(self, tree: PyTree, key: PRNGKeyArray) -> PRNGKeyArray:
        """`key`, once the floating-point arrays of `tree` are known.

        On CPUs one collective can overtake those inside a loop that it does not wait
        for, and the devices then disagree on their order. So loops that communicate
        must form one chain with all else that does.
        """
        arrays = filter(eqx.is_inexact_array, jax.tree.leaves(tree))
        for total in map(jnp.sum, arrays if self.mesh else ()):
            never = (total == 1) & (total == 2)
            key = jnp.where(never, jax.random.fold_in(key, 0), key)
        return key

    def sum_over_columns(
        self,
        fn: Callable[[Array, Array], Array],
        rows: Float[Array, "k n"],
        weights: Float[Array, " n"],
    ) -> Array:
        """The sum of `fn` over each device's columns, to which zeros add nothing."""
        if not self.mesh:
            return fn(rows, weights)
        spare = -len(weights) % self.count
        rows = jnp.pad(rows, ((0, 0), (0, spare))).reshape(len(rows), self.count, -1)
        weights = jnp.pad(weights, (0, spare)).reshape(self.count, -1)
        parts = jax.vmap(fn, (1, 0))(self.split(rows, 1), self.split(weights, 0))
        return self.replicate(jnp.sum(self.split(parts, 0), axis=0))


def placed_like(old: Array, new: ArrayLike) -> Array:
    """`new` on the devices of `old`, so that jit takes one for the other."""
    return jax.device_put(new, old.sharding if old.committed else None)
