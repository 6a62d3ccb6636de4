"""A checkpoint's file: a zip of a JSON header and Equinox's serialised pytrees."""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jaxtyping import Array, PyTree

from .._devices import placed_like

FORMAT = 1
PathLike = str | os.PathLike[str]


def _is_key(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _plain(tree: PyTree) -> dict[str, Array]:
    """The arrays of `tree` by their paths, with random keys as integers."""
    return {
        jax.tree_util.keystr(path): jax.random.key_data(x) if _is_key(x) else x
        for path, x in jax.tree.leaves_with_path(eqx.filter(tree, eqx.is_array))
    }


def _layout(arrays: dict[str, Array]) -> dict[str, str]:
    return {path: f"{x.dtype}{list(x.shape)}" for path, x in arrays.items()}


def write(path: PathLike, header: dict[str, Any], trees: dict[str, PyTree]) -> None:
    """Replace the file in one move, so that it is always a whole checkpoint.

    Every process must call this, and the first one writes.
    """
    plain = {name: _plain(tree) for name, tree in trees.items()}
    for arrays in plain.values():
        for name, x in arrays.items():
            if not x.is_fully_addressable:
                arrays[name] = process_allgather(x, tiled=True)
    if jax.process_index() != 0:
        return
    layouts = {name: _layout(arrays) for name, arrays in plain.items()}
    partial = Path(f"{os.fspath(path)}.partial")
    with partial.open("wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            header = {"format": FORMAT, "layouts": layouts, **header}
            archive.writestr("header.json", json.dumps(header))
            for name, arrays in plain.items():
                with archive.open(f"{name}.eqx", "w", force_zip64=True) as member:
                    eqx.tree_serialise_leaves(member, list(arrays.values()))  # pyright: ignore[reportArgumentType]
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


class Reader:
    """An open checkpoint whose checksums and format have been checked."""

    def __init__(self, archive: zipfile.ZipFile):
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        self._archive = archive
        self.header: dict[str, Any] = json.loads(archive.read("header.json"))
        if self.header["format"] != FORMAT:
            raise ValueError(
                f"{archive.filename} has format {self.header['format']}, and this "
                f"curvax reads format {FORMAT}. Upgrade curvax."
            )

    def mismatch(self, cause: str) -> ValueError:
        return ValueError(
            f"{self._archive.filename} is from another run: {cause}. Pass the model, "
            "data and solver that wrote it, or another path."
        )

    def read(self, name: str, like: PyTree) -> PyTree:
        """`like`, with the stored arrays in place of its own, on the same devices."""
        templates = _plain(like)
        stored, wanted = self.header["layouts"][name], _layout(templates)
        for path in stored | wanted:
            if stored.get(path) != wanted.get(path):
                raise self.mismatch(
                    f"`{name}{path}` is {stored.get(path, 'absent')} there and "
                    f"{wanted.get(path, 'absent')} here"
                )
        with self._archive.open(f"{name}.eqx") as member:
            loaded = eqx.tree_deserialise_leaves(
                member,  # pyright: ignore[reportArgumentType]
                [
                    np.empty(templates[path].shape, templates[path].dtype)
                    for path in stored
                ],
            )
        by_path = dict(zip(stored, loaded, strict=True))

        def restore(path: tuple, old: Any) -> Any:
            if not eqx.is_array(old):
                return old
            new = by_path[jax.tree_util.keystr(path)]
            if _is_key(old):
                new = jax.random.wrap_key_data(new, impl=jax.random.key_impl(old))
            return placed_like(old, new)

        return jax.tree.map_with_path(restore, like)


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[Reader]:
    with contextlib.ExitStack() as stack:
        try:
            reader = Reader(stack.enter_context(zipfile.ZipFile(path)))
        except (zipfile.BadZipFile, KeyError) as error:
            raise ValueError(
                f"{os.fspath(path)} is truncated, damaged or no curvax checkpoint "
                f"({error}). Restore a copy, or pass another path to start afresh."
            ) from None
        yield reader
