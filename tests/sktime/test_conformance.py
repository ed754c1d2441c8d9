"""sktime's own checks, one test for each."""

from sktime.utils.estimator_checks import check_estimator, parametrize_with_checks

from freeformer_forecast import FreEformerForecaster

# Each check fits many times. These run gradient descent too, since it could break them.
TRAINING_CHECKS = (
    "test_fit_idempotent",
    "test_fit_does_not_overwrite_hyper_params",
    "test_methods_do_not_change_random_seed",
    "test_persistence_via_pickle",
    "test_update_predict_single",
)


@parametrize_with_checks([FreEformerForecaster])
def test_sktime_check(obj, test_name):
    if not test_name.startswith(TRAINING_CHECKS):
        obj = FreEformerForecaster(effort="quick", random_state=0, verbose=False)
    results = check_estimator(obj, tests_to_run=test_name, raise_exceptions=True, verbose=False)
    assert set(results.values()) == {"PASSED"}
