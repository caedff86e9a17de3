"""Renders templates. Everything is escaped, and the browser may load only from this server."""

import re
from itertools import cycle
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ... import __version__
from ...store.db.paging import MOST_COUNTED
from . import wording
from .assets import asset_url

SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# Characters that could hide or reorder the surrounding text, or that cannot be encoded.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Users' text is escaped by then, so these match only the templates' own tags.
_TABLE = re.compile("<table>.*?</table>", re.DOTALL)
_COLUMN_TITLE = re.compile('<th scope="col"[^>]*>([^<]*)')
_CELL = re.compile(r"<t[dh]\b")


def link(path: str, /, **query: object) -> str:
    """Values that are None are left out."""
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given)}" if given else path


_templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(
    asset=asset_url, link=link, version=__version__, most_counted=MOST_COUNTED
)
_templates.filters["zip"] = zip
_templates.filters.update(
    {
        each.__name__: each
        for each in (
            wording.age,
            wording.clock,
            wording.compact,
            wording.cores,
            wording.moment,
            wording.number,
            wording.percent,
            wording.plural,
            wording.relative,
            wording.sentence,
            wording.size,
            wording.span,
            wording.tone,
        )
    }
)


def _label_cells(table: re.Match[str]) -> str:
    """Gives each cell its column's title, which a narrow screen shows in place of the heading."""
    titles = cycle(_COLUMN_TITLE.findall(table[0]))
    head, start, body = table[0].partition("<tbody>")
    return head + start + _CELL.sub(lambda cell: f'{cell[0]} data-title="{next(titles)}"', body)


def render(request: Request, template: str, code: int = 200, /, **values: Any) -> HTMLResponse:
    def here(**changes: object) -> str:
        """This page's address with some of its query changed."""
        return link(request.url.path, **{**request.query_params, **changes})

    common = {"viewer": None, "here": here, "path": request.url.path, "query": request.query_params}
    html = _templates.get_template(f"{template}.html").render(common | values)
    return HTMLResponse(_UNPRINTABLE.sub("\ufffd", _TABLE.sub(_label_cells, html)), code)
