"""Matrix-free curvature operators and Gauss-Newton solvers in JAX."""

from ._conveniences.checkpoints import load_checkpoint as load_checkpoint
from ._conveniences.plots import plot_convergence as plot_convergence
from ._conveniences.plots import plot_spectrum as plot_spectrum
from ._conveniences.training import Training as Training
from ._conveniences.training import train as train
from ._linalg.eigen import *  # noqa: F403
from ._linalg.hessian import HessianSolver as HessianSolver
from ._linalg.pcg import PCG as PCG
from ._linalg.sketch.sketch import RowSketch as RowSketch
from ._linalg.sketch.sketch import gram_diagonal as gram_diagonal
from ._linalg.sketch.sketch import row_sketch as row_sketch
from ._linalg.sketched_pcg import SketchedPCG as SketchedPCG
from ._operators.gauss_newton import (
    GaussNewtonLinearOperator as GaussNewtonLinearOperator,
)
from ._operators.low_rank import GramLinearOperator as GramLinearOperator
from ._operators.low_rank import (
    TruncatedEigenLinearOperator as TruncatedEigenLinearOperator,
)
from ._operators.woodbury import WoodburyLinearOperator as WoodburyLinearOperator
from ._solvers.hfngd import *  # noqa: F403
from ._solvers.sggn import *  # noqa: F403
