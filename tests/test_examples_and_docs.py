import re
from inspect import signature
from pathlib import Path

import pytest

import freeformer_forecast
from freeformer_forecast import FreEformerForecaster, FreEformerModel
from freeformer_forecast.nn import EnhancedAttention, FreEformer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
