import pytest
import torch
from pytorch_lightning import Callback
from synthetic import fitted, ringing, ts, waves

from freeformer_forecast import FreEformerModel

RUN = {"model_name": "run", "work_dir": "runs"}
SERIES = ts(ringing())


def run(**options):
    return fitted(ringing(), save_checkpoints=True, **{"pretrained": False} | options, **RUN)


def assert_equal(first, second):
    pair = first.state_dict(), second.state_dict()
    torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("options", [{}, {"pretrained": True, "effort": "quick"}], ids=str)
def test_the_last_checkpoint_is_the_fitted_model_and_the_best_has_its_calibration(options):
    trained = run(lookback=None, **options)
    last, best = (FreEformerModel.load_from_checkpoint(best=one, **RUN) for one in (False, True))
    assert_equal(last.network, trained.network)
    assert_equal(best.network.calibration, trained.network.calibration)
    assert last.summary() == best.summary() == trained.summary()
    sampling = {"series": SERIES, "num_samples": 5, "random_state": 0}
    assert last.predict(9, **sampling) == trained.predict(9, **sampling)


def test_a_checkpoint_of_a_run_that_died_has_about_the_fitted_intervals(monkeypatch):
    def die(*_):
        raise MemoryError

    expected = fitted(ringing(), pretrained=False, n_epochs=3).network.calibration.widening
    monkeypatch.setattr(Callback, "on_train_end", die)
    with pytest.raises(MemoryError):
        run(n_epochs=3, pl_trainer_kwargs={"callbacks": [Callback()]})
    found = FreEformerModel.load_from_checkpoint(**RUN).network.calibration.widening
    assert not torch.equal(found, torch.ones_like(found))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)


def test_a_finished_run_trains_again_or_is_extended():
    run(n_epochs=2)
    again, extended = (FreEformerModel.load_from_checkpoint(best=False, **RUN) for _ in range(2))
    per_epoch = again.summary().steps // 2
    extended.fit(SERIES, epochs=3, verbose=False)
    assert (extended.epochs_trained, extended.summary().steps) == (3, per_epoch)
    again.fit(ts(waves(columns="abcd")), verbose=False)
    assert again.summary().steps >= 2 * per_epoch
    assert_equal(FreEformerModel.load_from_checkpoint(best=False, **RUN).network, again.network)


def test_load_best_ends_on_the_weights_of_the_best_checkpoint():
    trained = run(n_epochs=3, fit={"val_series": ts(waves(seed=1)), "load_best": True})
    assert_equal(FreEformerModel.load_from_checkpoint(**RUN).network, trained.network)
