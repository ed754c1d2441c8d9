"""How far a forecast relies on what training taught the network."""

from typing import NamedTuple


class Hedge(NamedTuple):
    """Two shares between 0 and 1. With both at 1, the forecast is the network's own.

    Parameters
    ----------
    trust
        The network's share of the forecast. Its linear start has the rest.
    asymmetry
        How much counts of the difference that the network makes between rises and falls. Below 1,
        each window also passes through it upside down.
    """

    trust: float = 1.0
    asymmetry: float = 1.0
