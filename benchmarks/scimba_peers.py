"""scimba's optimisers on the hard problems, as generators of iterates.

Each term of a problem is a data residual to scimba, which so gets our network, points
and residual code. scimba forms the Jacobian, point by point, and takes the steps.

scimba requires PyTorch, which this does not use. To do without it, run
`pip install orbax-checkpoint && pip install --no-deps scimba`.
"""

import jax
from jax.core import eval_jaxpr
from jax.interpreters.partial_eval import dce_jaxpr
from scimba_jax.domains.meshless_domains.domains_2d import Square2D
from scimba_jax.nonlinear_approximation.approximation_spaces.approximation_spaces import (  # noqa: E501
    ApproximationSpace,
)
from scimba_jax.nonlinear_approximation.model_class.funcparam_matrix import (
    ParamScalarFunction,
)
from scimba_jax.nonlinear_approximation.networks.scimba_module import ScimbaModule
from scimba_jax.nonlinear_approximation.numerical_solvers.projectors import Projector
from scimba_jax.physical_models.abstract_physical_model import AbstractPhysicalModel
from scimba_jax.physical_models.abstract_residuals import DataResidual
from scimba_jax.utils.scimba_pytree import strip_weak_types, trainable


class Weights(ScimbaModule):
    params = trainable(True)

    def __init__(self, params):
        self.params = params

    def __call__(self, x):
        raise NotImplementedError("The problem's own code evaluates the network.")


class Term(DataResidual):
    """`fn(params, x)` is to equal the given values at the points."""

    def __init__(self, fn, points, given):
        super().__init__(model_type="x", data=(points, given))
        self.fn = lambda space, x: fn(space.models[0].params, x)

    def construct_residual(self, u):
        return ParamScalarFunction(u.dims, self.fn, u.f_type)


def _terms(residuals, params, args):
    """Each term at one point, without the others' code, which scimba would trace."""

    def at(params, x):
        return residuals(params, [(x[None], 0.0)] * len(args))

    traced = jax.make_jaxpr(at)(params, args[0][0][0])

    def alone(index):
        used = [i == index for i in range(len(args))]
        jaxpr, _ = dce_jaxpr(traced.jaxpr, used, instantiate=True)
        return lambda *x: eval_jaxpr(jaxpr, traced.consts, *jax.tree.leaves(x))[0]

    return map(alone, range(len(args)))


def iterates(residuals, params, args, interior_weight=0.1, **settings):
    """By default scimba weights every condition ten times as much as the equation."""
    sample = {str(i): (x, given[:, None]) for i, (x, given) in enumerate(args)}
    # No point is drawn from this domain.
    model = AbstractPhysicalModel(Square2D([(0, 1)] * 2, is_main_domain=True))
    for label, fn in zip(sample, _terms(residuals, params, args), strict=True):
        model.add_data_residual(label, Term(fn, *sample[label]))
    space = ApproximationSpace({"x": 2}, [(Weights(params), "scalar", None)], "x")
    weights = dict.fromkeys(sample, (10.0,)) | {"0": (10 * interior_weight,)}
    optimiser = Projector(model, space, None, weights=weights, **settings).optimizer

    @jax.jit
    def step(optimiser, space, sample):
        _, space, optimiser = optimiser.update(space, sample)
        return strip_weak_types((optimiser, space))

    optimiser, space = strip_weak_types((optimiser, space))
    while True:
        optimiser, space = step(optimiser, space, sample)
        yield space.models[0].params
