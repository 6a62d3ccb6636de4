"""What the search asks of the linear algebra, in one dimension or in several."""

import abc
from typing import NamedTuple

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int, PyTree

from .network import ShallowReLU

# The first block of points to use, and how many blocks at most.
Part = tuple[Int[Array, ""], Int[Array, ""]]


class Model(NamedTuple):
    """A network under construction, with spare slots and room for a linear term.

    u(x) = affine · (1, x) + Σ coefficients[i] · relu(planes[i] · (1, x)), summed over
    the active slots, in the geometry's own coordinates.
    """

    planes: Float[Array, "slots dimension+1"]
    coefficients: Float[Array, " slots"]
    affine: Float[Array, " dimension+1"]
    active: Bool[Array, " slots"]


class Fit(NamedTuple):
    """A model whose linear parameters are the best for its planes.

    The active slots come first.
    """

    model: Model
    loss: Float[Array, ""]
    # The rise in the loss if a neuron is dropped. An idle slot has infinity.
    worth: Float[Array, " slots"]
    # The rise in the loss is about Σ stiffness · a² if a linear term a is dropped.
    stiffness: Float[Array, " dimension"]
    # The sums over the points that `move` and `prune` work from.
    moments: PyTree[Array]


class Stage(NamedTuple):
    """One descent, and the edit that follows it."""

    trials: int  # The most fits that the descent may make.
    tolerance: float  # It ends when a step promises less than this part of the loss.
    edit: int


# Edits. The linear term is free in every stage but those that end in `KEEP`.
THIN, PRUNE, ORIENT, KEEP = range(4)


class AbstractGeometry(eqx.Module):
    """The samples, arranged for one way of doing the linear algebra."""

    # The last stage works on all the points.
    stages: eqx.AbstractClassVar[tuple[Stage, ...]]

    @property
    @abc.abstractmethod
    def block_count(self) -> int:
        """How many blocks the points are cut into."""

    @abc.abstractmethod
    def load(self, network: ShallowReLU) -> Model:
        """The network in the first slots of a model."""

    @abc.abstractmethod
    def store(self, model: Model, neurons: int) -> ShallowReLU:
        """The first slots of a model that has no linear term."""

    @abc.abstractmethod
    def fit(self, model: Model, free: Bool[Array, ""], part: Part) -> Fit:
        """Refit the linear parameters, with a linear term if it is `free`."""

    @abc.abstractmethod
    def move(
        self, fit: Fit, free: Bool[Array, ""], damping: Float[Array, ""]
    ) -> tuple[Model, Float[Array, ""]]:
        """A damped Gauss-Newton step of the planes, and the gain that it promises."""

    @abc.abstractmethod
    def grow(
        self,
        model: Model,
        points: Float[Array, "points dimension"],
        picks: Int[Array, " slots"],
        draws: Float[Array, "slots dimension+1"],
        boldness: Float[Array, ""],
    ) -> Model:
        """Fill spare slots with planes at the picked points.

        `draws` are uniform on [0, 1). `boldness`, in [0, 1), varies the kind of change.
        """

    @abc.abstractmethod
    def prune(self, fit: Fit, excess: Int[Array, ""], thin: Bool[Array, ""]) -> Model:
        """Drop the `excess` neurons of least worth, or only some of them if `thin`."""

    @abc.abstractmethod
    def linear_neuron(self, slope: Float[Array, " dimension"]) -> tuple[Array, Array]:
        """The plane and coefficient of a neuron that has this slope at every point."""
