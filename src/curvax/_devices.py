"""The devices that a computation runs on: their memory, and sharding across them."""

from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ._host import host_memory


def default_memory(data: PyTree = None) -> int:
    """The bytes that a computation on `data` may take on each of its devices.

    That is three quarters of what JAX may allocate on an accelerator, or half of what
    the process may use on the host. Where `data` names no device, as under `jit`
    without a mesh, the device is JAX's default one.
    """
    arrays = (x for x in jax.tree.leaves(data) if isinstance(x, jax.Array))
    devices = {device for array in arrays for device in _holders(array)}
    return min(map(_budget, devices or [_default_device()]))


def _holders(array: Array) -> Iterable[Any]:
    """The local devices that `array` ties a computation to."""
    if not isinstance(array, Tracer):
        return array.sharding.addressable_devices if array.committed else ()
    # A tracer knows only the kind of its mesh's devices.
    kind = jax.typeof(array).sharding.mesh.abstract_device
    if kind is None:
        return ()
    local = jax.local_devices(backend=kind.platform)
    return [device for device in local if device.device_kind == kind.device_kind]


def _default_device() -> Any:
    chosen = jax.config.values["jax_default_device"]
    is_platform = chosen is None or isinstance(chosen, str)
    return jax.local_devices(backend=chosen)[0] if is_platform else chosen


def _budget(device: Any) -> int:
    stats = None if device.platform == "cpu" else device.memory_stats()
    limit = (stats or {}).get("bytes_limit")
    return 3 * limit // 4 if limit else host_memory() // 2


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

    def map_columns(
        self, fn: Callable[[Array, Array], Array], x: Array, rows: Float[Array, "k n"]
    ) -> Float[Array, "k n"]:
        """`fn(x, rows)`, which treats each column alone, without gathering them.

        On a mesh, both arguments have a leading axis of devices.
        """
        if not self.mesh:
            return fn(x, rows)
        parts = jnp.moveaxis(self._by_device(rows), 1, 0)
        copies = jnp.broadcast_to(x, (self.count, *x.shape))
        parts = self.split(fn(self.split(copies, 0), self.split(parts, 0)), 0)
        joined = jnp.moveaxis(parts, 0, 1).reshape(len(rows), -1)
        return self.split(joined[:, : rows.shape[1]], 1)

    def _by_device(self, x: Float[Array, "*rows n"]) -> Float[Array, "*rows count _"]:
        """The last axis, padded with zeros and divided among the devices."""
        spare = -x.shape[-1] % self.count
        x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, spare)])
        return self.split(x.reshape(*x.shape[:-1], self.count, -1), -2)

    def sum_over_columns(
        self,
        fn: Callable[[Array, Array], Array],
        rows: Float[Array, "k n"],
        weights: Float[Array, " n"],
    ) -> Array:
        """The sum of `fn` over each device's columns, to which zeros add nothing."""
        if not self.mesh:
            return fn(rows, weights)
        parts = jax.vmap(fn, (1, 0))(self._by_device(rows), self._by_device(weights))
        return self.replicate(jnp.sum(self.split(parts, 0), axis=0))


def placed_like(old: Array, new: ArrayLike) -> Array:
    """`new` on the devices of `old`, so that jit takes one for the other."""
    return jax.device_put(new, old.sharding if old.committed else None)
