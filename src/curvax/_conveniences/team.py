"""The processes that take part in one run, and what they tell each other."""

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import ArrayLike, PyTree


class Team:
    """The processes that hold the arrays of a pytree. Most often it is this one alone.

    Other processes of the same job may be busy with problems of their own, so nothing
    here waits for them.
    """

    def __init__(self, tree: PyTree):
        shared = filter(_is_shared, jax.tree.leaves(tree))
        self._mesh = next((x.sharding.mesh for x in shared), None)
        devices = self._mesh.devices.flat if self._mesh else jax.local_devices()
        self.leads = jax.process_index() == min(x.process_index for x in devices)

    def gather(self, *values: bool | int) -> np.ndarray:
        """A row of `values` from each device. It waits for every process."""
        row = np.array([values], np.int32)
        if self._mesh is None:
            return row
        sharding = NamedSharding(self._mesh, PartitionSpec(self._mesh.axis_names))
        shape = self._mesh.size, len(values)
        return on_host(jax.make_array_from_callback(shape, sharding, lambda _: row))

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some process has raised it."""
        return [bool(column.any()) for column in self.gather(*flags).T]


def on_host(x: ArrayLike) -> np.ndarray:
    """The whole of `x`. Every process that holds a part of it must call this."""
    return process_allgather(x, tiled=True) if _is_shared(x) else np.asarray(x)


def _is_shared(x: object) -> bool:
    return isinstance(x, jax.Array) and not x.is_fully_addressable
