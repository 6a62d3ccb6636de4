"""What a checkpoint holds, and whether it belongs to the run that resumes it."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._checks import real_arrays
from .archive import PathLike, opened, write
from .stepping import Position, Stepper


class Store:
    """One run's checkpoint. The loss at its start tells it from other problems."""

    def __init__(self, path: PathLike, stepper: Stepper, y0: PyTree, args: PyTree):
        self.path, self._start = Path(path), y0
        self._solver = type(stepper.solver).__name__
        self._loss = lambda y: float(stepper.loss(y, args))
        self._first_loss = self._loss(y0)

    def save(self, position: Position, history: dict[str, list[float]]) -> None:
        if jax.process_index() != 0:
            return
        header = {
            "solver": self._solver,
            "first_loss": self._first_loss,
            "history": history,
        }
        rest = position._replace(best=None)
        trees = {"best": position.best, "start": self._start, "position": rest}
        write(self.path, header, trees)

    def load(self, like: Position) -> tuple[Position, dict[str, list[float]]]:
        with opened(self.path) as reader:
            if (solver := reader.header["solver"]) != self._solver:
                raise reader.mismatch(f"its solver is {solver}, not {self._solver}")
            best = reader.read("best", like.best)
            self._start = reader.read("start", self._start)
            stored, self._first_loss = (
                reader.header["first_loss"],
                self._loss(self._start),
            )
            rtol = float(jnp.finfo(like.loss.dtype).eps) ** 0.5
            if not np.isclose(self._first_loss, stored, rtol, 0, equal_nan=True):
                raise reader.mismatch(
                    f"the loss at its start was {stored:.9g}, and `fn` and `args` now "
                    f"give {self._first_loss:.9g}"
                )
            position = reader.read("position", like._replace(best=None))
            return position._replace(best=best), reader.header["history"]


def load_checkpoint(
    path: PathLike, like: PyTree[Array]
) -> tuple[PyTree[Array], dict[str, list[float]]]:
    """The best iterate and the history in a checkpoint that `train` wrote.

    `like` is any pytree with the unknowns' structure, shapes and dtypes.
    """
    with opened(path) as reader:
        return reader.read("best", real_arrays(like, "like")), reader.header["history"]
