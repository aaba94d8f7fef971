"""Makes HTML pages from templates that extend `page.html`."""

from __future__ import annotations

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
