"""optax's optimisers, as generators of iterates."""

import functools
import os

import jax
import optax

STEPS_AT_ONCE = 10

# Importing SOAP's package would otherwise keep compiled code from run to run.
os.environ["JNO_COMPILE_CACHE"] = "0"


def loss_of(residuals, args):
    return lambda y: optax.tree.norm(residuals(y, args), squared=True) / 2


def _optax(optimiser, step, residuals, params, args):
    @functools.partial(jax.jit, donate_argnums=1)
    def advance(y, state, args):
        loss = loss_of(residuals, args)

        def body(_, carry):
            update, state = step(loss, *carry)
            return optax.apply_updates(carry[0], update), state

        return jax.lax.fori_loop(0, STEPS_AT_ONCE, body, (y, state))

    # Weak types in the first state would cost the peer a second compilation.
    strong = functools.partial(jax.tree.map, lambda x: x.astype(x.dtype))
    y, state = params, jax.jit(lambda y: strong(optimiser.init(y)))(params)
    while True:
        y, state = advance(y, state, args)
        yield y


def lbfgs(*problem):
    """optax's L-BFGS with memory 50, and its own line search."""
    optimiser = optax.lbfgs(memory_size=50)

    def step(loss, y, state):
        value, grad = optax.value_and_grad_from_state(loss)(y, state=state)
        return optimiser.update(grad, state, y, value=value, grad=grad, value_fn=loss)

    return _optax(optimiser, step, *problem)


def _first_order(optimiser, *problem):
    def step(loss, y, state):
        return optimiser.update(jax.grad(loss)(y), state, y)

    return _optax(optimiser, step, *problem)


def adam(*problem):
    """The HF-NGD paper's schedule: 1,000 steps up to 1e-3, halved every 20,000."""
    rate = optax.warmup_exponential_decay_schedule(0, 1e-3, 1000, 20_000, 0.5)
    return _first_order(optax.adam(rate), *problem)


def sgd(*problem):
    """The HF-NGD paper's: a rate of 5e-3, momentum 0.9 and gradients clipped to 1."""
    clip = optax.clip_by_global_norm(1.0)
    return _first_order(optax.chain(clip, optax.sgd(5e-3, momentum=0.9)), *problem)


def _rate(peak):
    """jaxpi's schedule at a tenth of its length, as a race has few steps."""
    return optax.warmup_exponential_decay_schedule(0, peak, 200, 200, 0.9)


def soap(settings, *problem):
    """It needs jax-numerical-operators, and so Python 3.14 and JAX 0.10."""
    from jno.optimizers import soap

    return _first_order(soap(**settings, qr_dtype=float), *problem)


def muon(settings, *problem):
    return _first_order(optax.contrib.muon(**settings), *problem)


# The settings that go with the PINN library jaxpi, at ten times its rate.
_SOAP = {"learning_rate": _rate(1e-2), "b1": 0.9, "b2": 0.999}
_MUON = {"learning_rate": _rate(1e-2), "beta": 0.99, "adam_b1": 0.99}

SOLVERS = {
    "L-BFGS": lbfgs,
    "Adam": adam,
    "SGD": sgd,
    "SOAP": functools.partial(soap, {}),
    "SOAP-jaxpi": functools.partial(soap, _SOAP | {"precondition_frequency": 2}),
    "Muon": functools.partial(muon, {"learning_rate": _rate(1e-2)}),
    "Muon-jaxpi": functools.partial(
        muon, _MUON | {"ns_coeffs": (2, -1.5, 0.5), "ns_steps": 10}
    ),
}
