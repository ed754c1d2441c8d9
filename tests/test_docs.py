import re
from inspect import signature
from pathlib import Path

import pytest

import freeformer_forecast
from freeformer_forecast import FreEformerForecaster, FreEformerModel
from freeformer_forecast.tuning import Tuning

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", read(page), re.DOTALL))


def prose(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them. `mkdocs build --strict` checks the site's."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", list(filter(code, PAGES)), ids=lambda page: page.name)
def test_the_pages_code_runs(page, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    exec(code(page), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_pages_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"(?:::: freeformer_forecast\.|`)(\w+)", read("api.md"))
    assert set(freeformer_forecast.__all__) - set(listed) == set()


@pytest.mark.parametrize("estimator", [FreEformerModel, FreEformerForecaster])
def test_the_reference_has_every_parameter_and_default(estimator):
    rows = [
        f"| `{name}` | `{parameter.default!r}` |".replace("'", '"')
        for name, parameter in signature(estimator.__init__).parameters.items()
        if name not in ("self", "kwargs")
    ]
    assert [row for row in rows if row not in read("reference.md")] == []


def test_the_method_names_only_fields_that_tuning_has():
    named = set(re.findall(r"\bT\.([a-z_]+)", read("method.md")))
    assert named and named - Tuning.__dataclass_fields__.keys() == set()
