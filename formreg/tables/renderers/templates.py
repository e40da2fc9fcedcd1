"""Loading of the Jinja templates in this package."""

from collections.abc import Callable
from functools import cache

import jinja2

from formreg.tables.renderers.plain_text import escape_unprintable


@cache
def load_template(name: str, **filters: Callable[..., str]) -> jinja2.Template:
    """Compile the template file `name`, with `filters` in addition to the shared ones.

    HTML and XML templates escape their values automatically.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("formreg.tables.renderers", ""),
        autoescape=jinja2.select_autoescape(["html.jinja", "xml.jinja"]),
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(
        filters,
        escape_unprintable=escape_unprintable,
        class_name=lambda block: type(block).__name__,
    )
    return environment.get_template(name)
