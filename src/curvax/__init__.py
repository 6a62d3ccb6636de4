"""Matrix-free curvature operators and Gauss-Newton solvers in JAX."""

from ._conveniences.checkpoints import load_checkpoint as load_checkpoint
from ._conveniences.optax_adapter import OptaxState as OptaxState
from ._conveniences.optax_adapter import as_optax as as_optax
from ._conveniences.plots import plot_convergence as plot_convergence
from ._conveniences.plots import plot_spectrum as plot_spectrum
from ._conveniences.plots import plot_training as plot_training
from ._conveniences.record import OUTCOME as OUTCOME
from ._conveniences.resampled import Resampled as Resampled
from ._conveniences.results import Training as Training
from ._conveniences.results import TrainingError as TrainingError
from ._conveniences.training import train as train
from ._linalg.covariance import covariance as covariance
from ._linalg.covariance import standard_errors as standard_errors
from ._linalg.eigen.base import AbstractEigensolver as AbstractEigensolver
from ._linalg.eigen.base import EigenSolution as EigenSolution
from ._linalg.eigen.estimates import DensityEstimate as DensityEstimate
from ._linalg.eigen.estimates import Estimate as Estimate
from ._linalg.eigen.estimates import estimate_density as estimate_density
from ._linalg.eigen.estimates import estimate_diagonal as estimate_diagonal
from ._linalg.eigen.estimates import (
    estimate_effective_dimension as estimate_effective_dimension,
)
from ._linalg.eigen.estimates import estimate_logdet as estimate_logdet
from ._linalg.eigen.estimates import estimate_trace as estimate_trace
from ._linalg.eigen.factorisation import LanczosFactorisation as LanczosFactorisation
from ._linalg.eigen.factorisation import lanczos_factorisation as lanczos_factorisation
from ._linalg.eigen.lanczos import Lanczos as Lanczos
from ._linalg.eigen.lemma import PCGPrediction as PCGPrediction
from ._linalg.eigen.lemma import predict_pcg as predict_pcg
from ._linalg.eigen.orthogonal_iteration import (
    OrthogonalIteration as OrthogonalIteration,
)
from ._linalg.hessian import HessianSolver as HessianSolver
from ._linalg.matrix_function import (
    MatrixFunctionLinearOperator as MatrixFunctionLinearOperator,
)
from ._linalg.matrix_function import MatrixFunctionSolution as MatrixFunctionSolution
from ._linalg.nystrom import NystromApproximation as NystromApproximation
from ._linalg.nystrom import nystrom as nystrom
from ._linalg.pcg import PCG as PCG
from ._linalg.sampling import sample_gaussian as sample_gaussian
from ._linalg.sketched_pcg import SketchedPCG as SketchedPCG
from ._linalg.svd import SingularSolution as SingularSolution
from ._linalg.svd import truncated_svd as truncated_svd
from ._operators.batch_sum import BatchSumLinearOperator as BatchSumLinearOperator
from ._operators.cgls import LeastSquaresStep as LeastSquaresStep
from ._operators.explain import explain_sketch as explain_sketch
from ._operators.gauss_newton import (
    GaussNewtonLinearOperator as GaussNewtonLinearOperator,
)
from ._operators.hessian import HessianLinearOperator as HessianLinearOperator
from ._operators.losses import AbstractRobustLoss as AbstractRobustLoss
from ._operators.losses import CauchyLoss as CauchyLoss
from ._operators.losses import HuberLoss as HuberLoss
from ._operators.losses import SoftL1Loss as SoftL1Loss
from ._operators.low_rank import GramLinearOperator as GramLinearOperator
from ._operators.low_rank import (
    TruncatedEigenLinearOperator as TruncatedEigenLinearOperator,
)
from ._operators.products import multiply as multiply
from ._operators.sketch import RowSketch as RowSketch
from ._operators.sketch import gram_diagonal as gram_diagonal
from ._operators.sketch import row_sketch as row_sketch
from ._operators.tangent_kernel import (
    TangentKernelLinearOperator as TangentKernelLinearOperator,
)
from ._operators.woodbury import (
    WoodburyInverseLinearOperator as WoodburyInverseLinearOperator,
)
from ._operators.woodbury import WoodburyLinearOperator as WoodburyLinearOperator
from ._rows.report import SketchCause as SketchCause
from ._rows.report import SketchReport as SketchReport
from ._rows.report import SketchWarning as SketchWarning
from ._solvers.hfngd import implicit as _implicit
from ._solvers.hfngd.controls.base import AbstractStepControl as AbstractStepControl
from ._solvers.hfngd.controls.base import Step as Step
from ._solvers.hfngd.controls.bold import BoldControl as BoldControl
from ._solvers.hfngd.controls.cautious import CautiousControl as CautiousControl
from ._solvers.hfngd.controls.gradual import GradualControl as GradualControl
from ._solvers.hfngd.controls.line_search import LineSearchControl as LineSearchControl
from ._solvers.hfngd.curvature import AbstractCurvature as AbstractCurvature
from ._solvers.hfngd.curvature import AbstractDampedSystem as AbstractDampedSystem
from ._solvers.hfngd.curvature import Direction as Direction
from ._solvers.hfngd.iteration import HFNGDState as HFNGDState
from ._solvers.hfngd.model import Model as Model
from ._solvers.hfngd.policies.base import SKETCH as SKETCH
from ._solvers.hfngd.policies.dense import DensePolicy as DensePolicy
from ._solvers.hfngd.policies.eigen import EigenPolicy as EigenPolicy
from ._solvers.hfngd.policies.function import DiagonalPolicy as DiagonalPolicy
from ._solvers.hfngd.policies.function import IdentityPolicy as IdentityPolicy
from ._solvers.hfngd.policies.sketch import SketchPolicy as SketchPolicy
from ._solvers.hfngd.solver import HFNGD as HFNGD
from ._solvers.hfngd.stopping import AbstractStoppingRule as AbstractStoppingRule
from ._solvers.hfngd.stopping import StoppingRule as StoppingRule
from ._solvers.hfngd.summary import Summary as Summary
from ._solvers.hfngd.verdicts import STOP as STOP
from ._solvers.sggn.iteration import (
    AbstractShallowIteration as AbstractShallowIteration,
)
from ._solvers.sggn.network import ShallowReLU as ShallowReLU
from ._solvers.sggn.operators import (
    LayerGaussNewtonLinearOperator as LayerGaussNewtonLinearOperator,
)
from ._solvers.sggn.operators import MassLinearOperator as MassLinearOperator
from ._solvers.sggn.residuals import shallow_residuals as shallow_residuals
from ._solvers.sggn.samples import Samples as Samples
from ._solvers.sggn.slides import BlockGaussSeidel as BlockGaussSeidel
from ._solvers.sggn.solver import SgGN as SgGN
from ._solvers.sggn.swaps import NeuronSwaps as NeuronSwaps

_implicit.install()
