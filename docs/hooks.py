"""What mkdocs needs beyond its settings."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

from freeformer_forecast.config import NetworkConfig, TrainingConfig

ROOT = Path(__file__).parents[1]


class PlainDefaults(griffe.Extension):
    """Show a default such as `NetworkConfig.d_model` as its value."""

    def on_function_instance(self, *, func, **_):
        for parameter in func.parameters:
            owner, _, name = str(parameter.default).partition(".")
            for config in (NetworkConfig, TrainingConfig):
                if owner == config.__name__:
                    parameter.default = repr(getattr(config, name))


def on_files(files, config):
    """Add the changelog and the examples, so that the pages' links work in the site too."""
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    pages = {"CHANGELOG.md": changelog.replace("](docs/", "](")}
    for path in sorted((ROOT / "examples").rglob("*.py")):
        name = path.relative_to(ROOT).as_posix()
        code = path.read_text(encoding="utf-8")
        pages[name.removesuffix("py") + "md"] = f"# {name}\n\n```python\n{code}```\n"
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown, **_):
    markdown = markdown.replace("](../CHANGELOG.md", "](CHANGELOG.md")
    return re.sub(r"\]\(\.\./(examples/[\w/]+)\.py\)", r"](\1.md)", markdown)
