"""Every released format still opens, with its forecast. Never rewrite these files."""

from pathlib import Path

import numpy as np
import pytest
import sktime.base
from synthetic import assert_same

from freeformer_forecast import FreEformerModel
from freeformer_forecast.darts.saving import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_saved_model_gives_the_forecast_that_it_gave(version):
    folder = Path(__file__).parent / f"format_{version}"
    darts = FreEformerModel.load(folder / "darts.pt")
    forecast = darts.predict(2, predict_likelihood_parameters=True)
    assert_same(forecast.values(), np.loadtxt(folder / "darts.txt"), 1e-4)
    forecaster = sktime.base.load(folder / "sktime.zip")
    assert_same(forecaster.predict(4), np.loadtxt(folder / "sktime.txt"), 1e-4)
