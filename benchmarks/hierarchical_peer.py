"""`rw softmax+perseveration value-shaping` on two arms in NumPyro, for hierarchical.py."""

import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS


def model(trials):
    """Each array of `trials` is [trial, participant]."""
    count = trials["arms"].shape[1]
    means = numpyro.sample("means", distributions.Normal().expand([4, 1]))
    deviations = numpyro.sample("deviations", distributions.HalfNormal().expand([4, 1]))
    offsets = numpyro.sample("offsets", distributions.Normal().expand([4, count]))
    units = jax.nn.sigmoid(1.7 * (means + deviations * offsets))
    parameters = jnp.stack([units[0], 50 * units[1] ** 4, 10 * units[2] - 5, units[3]])
    learning_rate, inverse_temperature, perseveration, imitation_rate = parameters
    numpyro.deterministic("parameters", parameters)

    def step(state, trial):
        values, last_choice = (jnp.where(trial["is_first"], 0.0, each) for each in state)
        choice, is_own = jax.nn.one_hot(trial["arms"], 2).T, trial["is_own"]
        logits = inverse_temperature * values + perseveration * last_choice
        log_likelihood = is_own * (choice * jax.nn.log_softmax(logits, axis=0)).sum(axis=0)
        learned = values + learning_rate * choice * (trial["rewards"] - values)
        shaped = values + imitation_rate * (2 * choice - 1 - values)
        state = jnp.where(is_own, learned, shaped), jnp.where(is_own, choice, last_choice)
        return state, log_likelihood

    zeros = jnp.zeros((2, count))
    numpyro.factor("choices", jax.lax.scan(step, (zeros, zeros), trials)[1].sum())


def main():
    request = json.load(sys.stdin)
    trials = {name: jnp.array(column) for name, column in request["trials"].items()}
    start = time.process_time()
    mcmc = MCMC(
        NUTS(model),
        num_warmup=500,
        num_samples=500,
        num_chains=2,
        chain_method="sequential",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), trials)
    draws = np.asarray(mcmc.get_samples()["parameters"])
    quantiles = np.quantile(draws, [0.025, 0.5, 0.975], axis=0).T
    seconds = time.process_time() - start
    samples = mcmc.get_samples(group_by_chain=True)
    means, deviations = samples["means"], samples["deviations"]
    latents = np.concatenate([means + deviations * samples["offsets"], means, deviations], axis=-1)
    reply = {
        "seconds": seconds,
        "quantiles": quantiles.tolist(),
        "peer_sample_sizes": effective_sample_size(latents.swapaxes(-1, -2)).tolist(),
        "our_sample_sizes": effective_sample_size(np.array(request["draws"])).tolist(),
    }
    print(json.dumps(reply))


if __name__ == "__main__":
    main()
