"""A checkpoint's file: a zip of a JSON header and Equinox's serialised pytrees."""

import contextlib
import glob
import json
import os
import secrets
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._devices import placed_like
from .team import on_host

FORMAT = 2
PathLike = str | os.PathLike[str]
Arrays = Mapping[str, np.ndarray]
_TOKEN_BYTES = 8


def _is_key(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _data(x: Array) -> Array:
    return jax.random.key_data(x) if _is_key(x) else x


def _plain(tree: PyTree) -> dict[str, Array]:
    """The arrays of `tree` by their paths, with random keys as integers."""
    leaves = jax.tree.leaves_with_path(eqx.filter(tree, eqx.is_array))
    return {jax.tree_util.keystr(path): _data(x) for path, x in leaves}


def _kind(x: Array | np.ndarray) -> str:
    return f"{x.dtype}{list(x.shape)}"


def _layout(arrays: Mapping[str, Array | np.ndarray]) -> dict[str, str]:
    return {path: _kind(x) for path, x in arrays.items()}


def _storable(x: np.ndarray) -> np.ndarray:
    """NumPy's files cannot name bfloat16 and its kin, which go in as bytes."""
    native = issubclass(x.dtype.type, np.number | np.bool_)
    return x if native else x.view(f"V{x.itemsize}")


def gathered(tree: PyTree) -> Arrays:
    """The arrays of `tree` on the host. Every process of the run must call this."""
    return {path: on_host(x) for path, x in _plain(tree).items()}


def filled(like: PyTree, arrays: Arrays) -> PyTree:
    """`like`, with those of `arrays` that fit in place of its own, on its devices."""

    def fill(path: tuple, old: Any) -> Any:
        new: Any = arrays.get(jax.tree_util.keystr(path))
        if new is None or not eqx.is_array(old) or _kind(new) != _kind(_data(old)):
            return old
        if _is_key(old):
            new = jax.random.wrap_key_data(new, impl=jax.random.key_impl(old))
        return placed_like(old, new)

    return jax.tree.map_with_path(fill, like)


def write(path: Path, header: dict[str, Any], members: dict[str, Arrays]) -> None:
    """Replace the file in one move, so that it is always a whole checkpoint."""
    layouts = {name: _layout(arrays) for name, arrays in members.items()}
    header = {"format": FORMAT, "layouts": layouts, **header}
    partial = Path(f"{path}.{secrets.token_hex(_TOKEN_BYTES)}.partial")
    try:
        with partial.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr("header.json", json.dumps(header))
                for name, arrays in members.items():
                    leaves = [_storable(x) for x in arrays.values()]
                    with archive.open(f"{name}.eqx", "w", force_zip64=True) as member:
                        eqx.tree_serialise_leaves(member, leaves)  # pyright: ignore[reportArgumentType]
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(path: Path) -> None:
    """Clear away the writes of killed runs. The caller must hold the lock."""
    token = "[0-9a-f]" * 2 * _TOKEN_BYTES
    for partial in path.parent.glob(f"{glob.escape(path.name)}.{token}.partial"):
        with contextlib.suppress(OSError):
            partial.unlink()


class Reader:
    """An open checkpoint whose checksums and format have been checked."""

    def __init__(self, archive: zipfile.ZipFile):
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        self._archive = archive
        self.header: dict[str, Any] = json.loads(archive.read("header.json"))
        if self.header["format"] not in range(1, FORMAT + 1):
            raise ValueError(
                f"{archive.filename} has format {self.header['format']}, and this "
                f"curvax reads formats 1 to {FORMAT}. Upgrade curvax."
            )

    def mismatch(self, cause: str) -> ValueError:
        return ValueError(
            f"{self._archive.filename} is from another run: {cause}. Pass the model, "
            "start, data and solver that wrote it, or another path. "
            "`curvax.load_checkpoint` reads the model in it."
        )

    def difference(self, name: str, like: PyTree) -> str | None:
        """The first array whose path, dtype or shape is not as in `like`, in words."""
        stored, wanted = self.header["layouts"][name], _layout(_plain(like))
        for path in stored | wanted:
            if stored.get(path) != wanted.get(path):
                return (
                    f"`{name}{path}` is {stored.get(path, 'absent')} there and "
                    f"{wanted.get(path, 'absent')} here"
                )
        return None

    def arrays(self, name: str) -> Arrays:
        """The stored arrays by their paths."""
        with self._archive.open(f"{name}.eqx") as member:
            return {
                path: np.lib.format.read_array(member).view(kind.partition("[")[0])
                for path, kind in self.header["layouts"][name].items()
            }

    def read(self, name: str, like: PyTree) -> PyTree:
        """`like`, with the stored arrays in place of all of its own."""
        if cause := self.difference(name, like):
            raise self.mismatch(cause)
        return filled(like, self.arrays(name))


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
