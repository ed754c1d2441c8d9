"""Start the learned term from the data, with the links that a FreEformer would find there."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from freeformer_forecast.nn.leaders import Leaders
from freeformer_forecast.training import fit_arrays

# softplus(B) is never 0. A row's other entries share this much.
UNLINKED_WEIGHT = 0.01


def starting_logits(data: Any, token_counts: set[int]) -> Tensor:
    """B, as (variates, variates), for layers with these counts of tokens."""
    frame = data.to_dataframe() if hasattr(data, "to_dataframe") else data
    if np.ndim(frame) != 2 or np.shape(frame)[1] not in token_counts - {1}:
        raise ValueError(
            "`data` must be (rows, variates), with two or more variates and one for each token of "
            f"a layer. Its shape is {tuple(np.shape(frame))}, and the layers have "
            f"{sorted(token_counts)} tokens. If the tokens are not variates, leave `data` out."
        )
    index = frame.index if isinstance(frame, pd.DataFrame) else None
    # With stamps, the calendar's cycles are taken out first, and cannot pass for a lead.
    times = index if isinstance(index, pd.DatetimeIndex) and index.freq else None
    values = np.asarray(frame.detach().cpu() if isinstance(frame, Tensor) else frame, np.float64)
    network, _ = fit_arrays(
        values, times=times, output_chunk_length=1, effort="quick", random_state=0
    )
    assert isinstance(network.leaders, Leaders)
    with torch.no_grad():
        columns = network.columns(None)
        links = network.leaders.links(network.leaders.locate(columns), columns).matrix()[0]
    return links.clamp(min=UNLINKED_WEIGHT / len(links)).expm1().log()
