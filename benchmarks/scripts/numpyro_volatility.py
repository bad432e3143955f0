"""A stochastic volatility model under NUTS, with numpyro's default progress bar."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

rng = np.random.default_rng(0)
returns = (np.exp(np.cumsum(0.1 * rng.normal(size=500))) * rng.standard_t(8, 500)).astype("f")


def model(returns):
    step = numpyro.sample("step", dist.Exponential(10.0))
    volatility = numpyro.sample("volatility", dist.GaussianRandomWalk(step, len(returns)))
    tails = numpyro.sample("tails", dist.Exponential(0.1))
    numpyro.sample("returns", dist.StudentT(tails, 0.0, jnp.exp(volatility)), obs=returns)


mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=700)
mcmc.run(jax.random.key(0), returns)
print(float(mcmc.get_samples()["step"].mean()))
