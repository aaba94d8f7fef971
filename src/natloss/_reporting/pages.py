"""Makes HTML pages from templates that extend `page.html`."""

from __future__ import annotations

import html
from collections.abc import Callable
from typing import Any

from natloss._reporting import extras


def render(template: str, **values: Any) -> str:
    """Fill a template, given by its path in the package, with values that are escaped."""
    extras.require("jinja2", needed_by="to_html")
    import jinja2  # noqa: PLC0415

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("natloss", ""),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template(template).render(**values)


def for_notebook(to_html: Callable[[], str], height: int = 48) -> str | None:
    """A page in a frame, for `_repr_html_`. None, which shows the repr, if an extra is missing."""
    try:
        page = html.escape(to_html())
    except extras.MissingExtraError:
        return None
    # The frame keeps the page's styles and the notebook's apart.
    style = f"width: 100%; height: {height}rem; border: 0; resize: vertical"
    options = f'title="natloss report" sandbox="allow-same-origin" style="{style}"'
    return f'<iframe {options} srcdoc="{page}"></iframe>'
