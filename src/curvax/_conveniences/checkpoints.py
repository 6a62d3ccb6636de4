"""What a checkpoint holds, and whether it belongs to the run that resumes it."""

import warnings
from collections.abc import Callable
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._checks import real_arrays
from .archive import PathLike, opened, write
from .stepping import Position, Stepper

History = dict[str, list[float]]


class Store:
    """One run's checkpoint. The loss at its start tells it from other problems."""

    def __init__(self, path: PathLike, stepper: Stepper, y0: PyTree, args: PyTree):
        self.path, self._stepper = Path(path), stepper
        self._start, self._args = y0, args
        self._solver = type(stepper.solver).__name__
        self._settings = eqx.tree_pformat(stepper.solver)
        self._first_loss = self._loss(y0, args)

    def _loss(self, y: PyTree[Array], args: PyTree) -> float:
        return float(self._stepper.loss(y, args))

    def save(self, position: Position, args: PyTree, history: History) -> None:
        """A write that fails is a warning, since the run itself is worth more."""
        if not np.isfinite(self._first_loss):
            return  # There is nothing to resume, and mended data would be refused.
        header = {
            "solver": self._solver,
            "settings": self._settings,
            "first_loss": self._first_loss,
            "best_loss": self._loss(position.best, args),
            "history": history,
        }
        rest = position._replace(best=None)
        trees = {"best": position.best, "start": self._start, "position": rest}
        try:
            write(self.path, header, trees)
        except OSError as error:
            warnings.warn(
                f"The checkpoint {self.path} was not written: {error}.",
                RuntimeWarning,
                stacklevel=3,
            )

    def load(
        self, like: Position, args_for: Callable[[int], PyTree]
    ) -> tuple[Position, PyTree, History]:
        """The position, the `args` of its last step, and the history."""
        with opened(self.path) as reader:
            header = reader.header
            if header["solver"] != self._solver:
                cause = f"its solver is {header['solver']}, not {self._solver}"
                raise reader.mismatch(cause)
            best = reader.read("best", like.best)
            self._start = reader.read("start", self._start)
            position = reader.read("position", like._replace(best=None))

            rtol = float(jnp.finfo(like.loss.dtype).eps) ** 0.5
            self._first_loss = self._loss(self._start, self._args)
            if not np.isclose(self._first_loss, header["first_loss"], rtol, 0):
                raise reader.mismatch(
                    f"the loss at its start was {header['first_loss']:.9g}, and `fn` "
                    f"and `args` now give {self._first_loss:.9g}"
                )
        args = args_for(len(header["history"]["step"]) - 1)
        redrawn = not np.isclose(self._loss(best, args), header["best_loss"], rtol, 0)
        # The state describes the old points, and a verdict holds for the old settings.
        if redrawn or (position.done and header["settings"] != self._settings):
            return self._stepper.start(best, args), args, header["history"]
        return position._replace(best=best), args, header["history"]


def load_checkpoint(
    path: PathLike, like: PyTree[Array]
) -> tuple[PyTree[Array], History]:
    """The best iterate and the history in a checkpoint that `train` wrote.

    `like` is any pytree with the unknowns' structure, shapes and dtypes.
    """
    like = jax.tree.map(lambda x: jnp.zeros_like(x) if hasattr(x, "shape") else x, like)
    with opened(path) as reader:
        return reader.read("best", real_arrays(like, "like")), reader.header["history"]
