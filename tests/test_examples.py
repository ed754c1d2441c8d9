import re
import runpy
import sys
from pathlib import Path

import pytest
from processes import run_python
from safetensors.torch import load_file

from freeformer_forecast.nn.network import starting_weights

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["example"])

    def run(name):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern, text)]


def is_picture(name):
    return Path(name).stat().st_size > 10_000


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bases", r"own: \d\.\d+%"),
        ("explain", r"combined +4 "),
        ("gaps", r"'office': 0\.[01]"),
        ("retrofit", r"layers\.1\.self_attn\.learned\.logits \(5, 5\) - the town looks to hills"),
        ("tuning", r"Best: .*'input_chunk_length': (24|96|168)\b"),
    ],
)
def test_the_example_shows_what_it_promises(run_example, name, expected):
    assert re.search(expected, run_example(name))


def test_the_quickstart_beats_seasonal_naive_and_saves_a_plot(run_example):
    ours, naive = numbers(r"([\d.]+)% day-ahead", run_example("quickstart"))
    assert ours < 0.8 * naive and is_picture("quickstart.png")


def test_the_promotion_adds_its_60_units_on_its_own_day(run_example):
    days = re.findall(r"2024-\S+ +([\d.]+) +([\d.]+)", run_example("covariates"))
    added = [float(promoted) - float(usual) for usual, promoted in days]
    assert added == pytest.approx([0, 0, 0, 60, 0, 0, 0], abs=5)


def test_each_meter_is_forecast_at_its_own_size(run_example):
    output = run_example("panel")
    forecasts = numbers(r"meter \d +\S+ \S+ +([\d.]+)", output)
    assert [value / 10**n for n, value in enumerate(forecasts)] == pytest.approx([520] * 5, rel=0.3)


def test_the_totals_interval_is_as_wide_as_lasting_weather_makes_it(run_example):
    (interval,) = re.findall(r"interval: \[ *([\d.]+) +([\d.]+)", run_example("intervals"))
    low, high = map(float, interval)
    assert (low + high) / 2 == pytest.approx(24 * 900 * (5 - 0.8), rel=0.15)
    # A day's total has a deviation of about 3,300. Independent steps would give 1,300.
    assert high - low == pytest.approx(2 * 1.28 * 3_300, rel=0.35)


def test_the_ranking_puts_freeformer_well_above_seasonal_naive(run_example):
    output = run_example("sktime_ranking")
    ours, naive = numbers(r"(?:FreEformer|seasonal naive) +([\d.]+)", output)
    assert output.index("FreEformer") < output.index("seasonal naive") and ours < 0.8 * naive


def test_demand_adds_up_and_its_stock_level_covers_as_stated(run_example):
    output = run_example("demand")
    total, north, *others = numbers(r"(\d+\.\d)\n", output)[:9]
    assert (total, north) == pytest.approx((north + others[3], sum(others[:3])), abs=0.2)
    # 156 orders: two and a half standard errors.
    assert numbers(r"covered (\d+)%", output) == pytest.approx([90], abs=6)
    assert is_picture("demand.png")


def test_the_rivers_leaders_are_found_and_halve_the_error(run_example):
    output = run_example("leaders")
    softmax, enhanced = numbers(r"MAE ([\d.]+)", output)
    links = set(re.findall(r"\n\d+ +(\w+) +(\w+) +(\d+)", output))
    assert {("town", "hills", "2"), ("port", "town", "3"), ("port", "moor", "4")} <= links
    assert not any("island" in link for link in links)
    assert enhanced < softmax / 2 and is_picture("leaders.png")


def test_the_explained_holiday_takes_its_150(run_example):
    output = run_example("explain_forecast")
    assert re.search(r"level +day +week +temperature +holiday +rest", output)
    assert numbers(r":00 .* (\S+) +\S+\n", output) == pytest.approx([-150] * 6, abs=15)
    assert is_picture("parts.png")


def test_the_notes_halve_the_error(run_example):
    pytest.importorskip("sentence_transformers", reason="it needs the extra `text`")
    without, with_notes = numbers(r"MAE .*: ([\d.]+)", run_example("text"))
    assert with_notes < without / 2


def test_the_onnx_model_forecasts_in_a_process_without_torch(run_example):
    expected = run_example("onnx_export")
    blocked = (
        "sys.modules.update(dict.fromkeys(['torch', 'pandas', 'darts', 'freeformer_forecast']))"
    )
    script = EXAMPLES / "onnx_forecast.py"
    output = run_python(
        "-c", f"import runpy, sys; {blocked}; runpy.run_path({str(script)!r})"
    ).stdout
    first, second = (re.findall(r"\d[\d.e+-]*", text)[:4] for text in (expected, output.decode()))
    assert list(map(float, second)) == pytest.approx(list(map(float, first)), rel=1e-3, abs=0.011)


def test_pretraining_makes_weights_of_the_shipped_shapes(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "pretraining")
    monkeypatch.setattr(sys, "argv", ["pretrain", "made", "--draws", "6", "--steps", "3"])
    runpy.run_path(str(EXAMPLES / "pretraining" / "pretrain.py"), run_name="__main__")
    made, shipped = load_file("made"), starting_weights()
    assert {name: w.shape for name, w in made.items()} == {n: w.shape for n, w in shipped.items()}
    assert all(weight.isfinite().all() for weight in made.values())
