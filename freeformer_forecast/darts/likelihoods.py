"""Pair Darts' likelihoods with the network's outputs."""

import torch
from darts.utils.likelihood_models import torch as darts
from torch import Tensor

from freeformer_forecast.nn import outputs

# Each class's output, and the first of its parameters that Darts passes through a softplus.
_DISTRIBUTIONS = {
    darts.GaussianLikelihood: (outputs.Gaussian, 1),
    darts.LaplaceLikelihood: (outputs.Laplace, 1),
    darts.PoissonLikelihood: (outputs.Poisson, 0),
    darts.NegativeBinomialLikelihood: (outputs.NegativeBinomial, 0),
}


def output_for(likelihood: darts.TorchLikelihood | None) -> outputs.Output:
    if likelihood is None:
        return outputs.Output()
    kind = type(likelihood)
    if kind is darts.QuantileRegression:
        return outputs.Quantiles(likelihood.quantiles)
    if kind not in _DISTRIBUTIONS:
        allowed = [known.__name__ for known in (darts.QuantileRegression, *_DISTRIBUTIONS)]
        name = likelihood.__name__ if isinstance(likelihood, type) else kind.__name__
        raise ValueError(
            f"`likelihood` must be an instance of one of {allowed}, got {name}. The parameters of "
            "other likelihoods cannot be brought back from a window's scale to the data's."
        )
    priors = likelihood._prior_params or ()
    if any(prior is not None for prior in priors) or getattr(likelihood, "beta_nll", None):
        raise ValueError(
            f"{kind.__name__} takes no prior and no `beta_nll` here, since those depend on the "
            "data's scale. Leave them out."
        )
    return _DISTRIBUTIONS[kind][0]()


def as_darts_output(likelihood: darts.TorchLikelihood | None, parameters: Tensor) -> Tensor:
    """What ``likelihood`` takes in order to arrive at ``parameters`` (..., parameters)."""
    if type(likelihood) not in _DISTRIBUTIONS:
        return parameters
    free, positive = parameters.tensor_split([_DISTRIBUTIONS[type(likelihood)][1]], -1)
    positive = positive.clamp(min=torch.finfo(positive.dtype).tiny ** 0.9)
    return torch.cat([free, outputs.inverse_softplus(positive)], -1)
