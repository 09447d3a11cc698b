"""From a template to a card, or to one HTML file that needs no other file, no network and no script."""

import html
import math
import re
from pathlib import Path
from typing import Any

import jinja2

from polarkit.storage.files import atomic_file


def render(template: str, **values: Any) -> str:
    """HTML is escaped throughout. In Markdown, users' text must go through the filter `text`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=not template.endswith(".md"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=template.endswith(".md"),
    )
    environment.filters.update(figure=_figure, commas="{:,}".format, text=escape_markdown, zip=zip)
    return environment.get_template(template).render(values)


def write_page(path: Path, template: str, **values: Any) -> None:
    with atomic_file(path) as draft:
        draft.write_text(render(template, **values), encoding="utf-8", errors="replace")


def escape_markdown(text: str) -> str:
    """Users' text as Markdown that shows it as it is. An underscore within a word means nothing, and is left."""
    text = html.escape(" ".join(text.split()), quote=False)
    return re.sub(r"[\\`*\[\]|~$#{}]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _figure(value: float, spec: str = ".3f") -> str:
    return "–" if math.isnan(value) else format(value, spec).replace("-", "−")
