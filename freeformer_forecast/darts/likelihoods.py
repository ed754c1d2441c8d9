"""Pair Darts' likelihoods with the network's outputs."""

import torch
from darts.utils.likelihood_models import torch as darts
from torch import Tensor

from freeformer_forecast.darts.private import has_prior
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
    if has_prior(likelihood) or getattr(likelihood, "beta_nll", None):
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
    before_softplus = positive + (-(-positive).expm1()).log()
    return torch.cat([free, before_softplus], -1)


def as_darts_parameters(likelihood: darts.TorchLikelihood | None, parameters: Tensor) -> Tensor:
    """(..., parameters) as Darts names them. Only the negative binomial's differ: r and p."""
    if type(likelihood) is not darts.NegativeBinomialLikelihood:
        return parameters
    mean, dispersion = parameters.unbind(-1)
    return torch.stack([1 / dispersion, 1 - 1 / (1 + mean * dispersion)], -1)
