"""sktime's own checks, one test for each."""

from sktime.utils.estimator_checks import check_estimator, parametrize_with_checks

from freeformer_forecast import FreEformerForecaster

# These fit hundreds of times to check only the index, which does not depend on training.
INDEX_CHECKS = ("test_predict_time_index", "test_update_predict_predicted_index")


@parametrize_with_checks([FreEformerForecaster])
def test_sktime_check(obj, test_name):
    if test_name.startswith(INDEX_CHECKS):
        obj = FreEformerForecaster(effort="quick", random_state=0, verbose=False)
    results = check_estimator(obj, tests_to_run=test_name, raise_exceptions=True, verbose=False)
    assert set(results.values()) == {"PASSED"}
