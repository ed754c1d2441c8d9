import re
import runpy
import sys
from inspect import signature
from pathlib import Path

import pytest
from processes import run_python

import freeformer_forecast
from freeformer_forecast import FreEformerForecaster, FreEformerModel
from freeformer_forecast.nn import EnhancedAttention, FreEformer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def run_example(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["example"])

    def run(name):
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bases", r"own: \d\.\d+%"),
        ("covariates", r"2024-09-30 +\d+\.0 +1[3-7]\d\.0"),
        ("explain", r"combined +4 "),
        ("gaps", r"'office': 0\.[01]"),
        ("intervals", r"\(48, 1, 200\)"),
        ("panel", r"meter 4"),
        ("retrofit", r"layers\.1\.self_attn\.learned\.logits \(21, 21\)"),
        ("sktime_ranking", r"seconds\nFreEformer"),
        ("tuning", r"Pruned: [1-9]"),
    ],
)
def test_the_example_shows_what_it_promises(run_example, name, expected):
    assert re.search(expected, run_example(name))


def test_the_quickstart_beats_seasonal_naive_and_saves_a_plot(run_example):
    ours, naive = map(float, re.findall(r"([\d.]+)%", run_example("quickstart")))
    assert ours < 0.8 * naive and Path("quickstart.png").stat().st_size > 10_000


def test_the_embedding_halves_the_error(run_example):
    without, with_embedding = map(float, re.findall(r"\d+\.\d+", run_example("embeddings")))
    assert with_embedding < without / 2


def test_the_onnx_model_forecasts_in_a_process_without_torch(run_example):
    expected = run_example("onnx_export")
    blocked = (
        "sys.modules.update(dict.fromkeys(['torch', 'pandas', 'darts', 'freeformer_forecast']))"
    )
    script = ROOT / "examples" / "onnx_forecast.py"
    output = run_python(
        "-c", f"import runpy, sys; {blocked}; runpy.run_path({str(script)!r})"
    ).stdout
    first, second = (re.findall(r"\d[\d.e+-]*", text)[:4] for text in (expected, output.decode()))
    assert list(map(float, second)) == pytest.approx(list(map(float, first)), rel=1e-3, abs=0.011)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_pages_code_runs_and_its_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_has_every_public_name_and_default():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in freeformer_forecast.__all__ if f"`{name}" not in reference] == []
    for public in (FreEformerModel, FreEformerForecaster, FreEformer, EnhancedAttention):
        for name, parameter in signature(public.__init__).parameters.items():
            default = (
                "required" if parameter.default is parameter.empty else f"`{parameter.default!r}`"
            )
            row = f"| `{name}` | {default} |".replace("'", '"')
            assert name in ("self", "kwargs") or row in reference
