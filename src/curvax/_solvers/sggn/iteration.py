"""The part of `SgGN` that users can swap."""

import abc

import equinox as eqx
from jaxtyping import Array, Float, Int, PyTree

from .frame import Frame
from .network import ShallowReLU
from .samples import Samples


class AbstractShallowIteration(eqx.Module):
    """One iteration of `SgGN`. The solver checks the input and decides when to stop."""

    # Whether the solver turns down a proposal that does not lower the loss.
    monotone: eqx.AbstractClassVar[bool]

    @abc.abstractmethod
    def init(self, network: ShallowReLU, samples: Samples, frame: Frame) -> PyTree:
        """The first state. In one dimension, the points ascend."""

    @abc.abstractmethod
    def propose(
        self,
        network: ShallowReLU,
        samples: Samples,
        residuals: Float[Array, " points"],
        stalled: Int[Array, ""],
        state: PyTree,
    ) -> tuple[ShallowReLU, PyTree]:
        """The next network, after `stalled` iterations without progress.

        `residuals` are those of `network`, in the units of the frame.
        """
