"""The HTML renderer."""

import base64
from collections.abc import Iterable

from formreg.tables.blocks import DocumentBlock
from formreg.tables.renderers.templates import load_template
from formreg.tables.renderers.typesetting import typeset_blocks


def render_html(blocks: Iterable[DocumentBlock], page_title: str | None = None) -> str:
    """Render `blocks` as an HTML fragment or, if `page_title` is given, as a complete page."""
    template = load_template("document.html.jinja", encode_base64=_encode_base64)
    return template.render(blocks=typeset_blocks(blocks), title=page_title)


def _encode_base64(data: bytes) -> str:
    """Return `data` as Base64 text."""
    return base64.b64encode(data).decode()
