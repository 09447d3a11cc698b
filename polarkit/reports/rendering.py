"""From a template to one HTML file that needs no other file, no network and no script."""

import math
from pathlib import Path
from typing import Any

import jinja2

from polarkit.folders import atomic_file


def _figure(value: float, spec: str = ".3f") -> str:
    return "–" if math.isnan(value) else format(value, spec).replace("-", "−")


def write_page(path: Path, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(figure=_figure, commas="{:,}".format)
    with atomic_file(path) as draft:
        draft.write_text(environment.get_template(template).render(values), encoding="utf-8", errors="replace")
