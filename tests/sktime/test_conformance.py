"""sktime's own checks, one test for each."""

from sktime.utils.estimator_checks import check_estimator, parametrize_with_checks

from freeformer_forecast import FreEformerForecaster


@parametrize_with_checks([FreEformerForecaster])
def test_sktime_check(obj, test_name):
    results = check_estimator(obj, tests_to_run=test_name, raise_exceptions=True, verbose=False)
    assert set(results.values()) == {"PASSED"}
