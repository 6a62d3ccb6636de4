from .iteration import AbstractShallowIteration
from .network import ShallowReLU
from .operators import LayerGaussNewtonLinearOperator, MassLinearOperator
from .residuals import shallow_residuals
from .samples import Samples
from .slides import BlockGaussSeidel
from .solver import SgGN
from .swaps import NeuronSwaps

__all__ = [
    "AbstractShallowIteration",
    "BlockGaussSeidel",
    "LayerGaussNewtonLinearOperator",
    "MassLinearOperator",
    "NeuronSwaps",
    "Samples",
    "SgGN",
    "ShallowReLU",
    "shallow_residuals",
]
