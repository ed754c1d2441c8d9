import io

import numpy as np
import pandas as pd
import pytest
from synthetic import assert_same, fitted, forecaster, ts, waves

from freeformer_forecast import AttentionReport, plot_spectrum

AWKWARD = ["$x_{$", "_hidden", "cost in $ or $"]


def test_the_report_holds_the_papers_matrices_under_the_callers_names():
    trained = fitted(n_layers=2)
    report = trained.explain_attention(ts(waves()[["c", "a", "b"]]))
    assert list(report.learned_share.index) == [
        ("real", 0),
        ("real", 1),
        ("imaginary", 0),
        ("imaginary", 1),
    ]
    softmax, learned, combined = (
        report.matrices["imaginary", 1, kind] for kind in ("softmax", "learned", "combined")
    )
    assert list(softmax.columns) == ["c", "a", "b"]
    assert_same(softmax.sum(axis=1), 1, 1e-6)
    assert_same(combined, (softmax + learned).div((softmax + learned).sum(axis=1), axis=0), 1e-6)
    term = trained.network.mixer.encoders[1].blocks[1].attention.learned
    assert learned.loc["a", "c"] == pytest.approx(term.matrix(3)[0, 2].item())


def test_ranks_and_shares_of_known_matrices():
    uniform, identity = pd.DataFrame(np.full((4, 4), 0.25)), pd.DataFrame(3 * np.eye(4))
    ranks = AttentionReport(
        {("real", 0, "softmax"): uniform, ("real", 0, "learned"): identity}
    ).ranks
    assert_same(ranks.to_numpy(), [[1, 1, 0.75], [4, 4, 0.75]], 1e-6)


@pytest.mark.parametrize(
    ("options", "branches"),
    [
        ({"basis": "haar"}, ["coarse", "fine"]),
        ({"branches": "joint", "attention": "softmax"}, ["joint"]),
        ({"branches": "shared"}, ["real", "imaginary"]),
    ],
)
def test_both_estimators_give_the_same_report(options, branches):
    X = waves(200, "x", seed=1)
    darts = fitted(fit={"future_covariates": ts(X)}, **options).explain_attention().ranks
    trained = forecaster(**options).fit(waves(), X)
    assert list(darts.index.unique("branch")) == branches
    for report in (trained.explain_attention(), trained.explain_attention(waves(), X)):
        pd.testing.assert_frame_equal(report.ranks, darts)


def test_column_names_are_drawn_as_plain_text():
    frame = waves(columns=AWKWARD)
    heat_maps, spectrum = fitted(frame).explain_attention().plot(), plot_spectrum(frame)
    assert [label.get_text() for label in heat_maps.axes[0].get_yticklabels()] == AWKWARD
    assert [text.get_text() for text in spectrum.axes[0].get_legend().get_texts()] == [
        *AWKWARD,
        "mean",
    ]
    for figure in (heat_maps, spectrum):
        figure.savefig(io.BytesIO(), dpi=30)


def test_the_spectrum_marks_the_periods_that_are_there():
    frame = waves(4000, period=24) + 2 * waves(4000, period=168, seed=1)
    frame.iloc[50:55] = np.nan
    marks = [float(text.get_text()) for text in plot_spectrum(ts(frame)).axes[0].texts]
    assert marks == pytest.approx([168, 24], rel=0.02)
