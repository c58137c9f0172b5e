"""Templates, the two static files, and the headers of every response."""

import functools
import secrets
from hashlib import blake2b
from importlib.resources import files
from typing import Any

import jinja2
from starlette.requests import Request
from starlette.responses import Response

from tailrace_gateway.console import wording

HEADERS = {
    # No image from anywhere else, so not even a fault in escaping could send data out by one.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

_ASSETS = {
    "console.css": "text/css",
    "console.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
_FILTERS = (
    wording.as_json,
    wording.as_text,
    wording.counted,
    wording.exact,
    wording.from_now,
    wording.short,
    wording.span,
    wording.stamp,
    wording.usd,
    wording.words,
)


@functools.cache
def _asset(name: str) -> bytes:
    return files(__package__).joinpath("static", name).read_bytes()


@functools.cache
def _asset_url(name: str) -> str:
    return wording.url("static", name, v=blake2b(_asset(name), digest_size=6).hexdigest())


async def asset(request: Request) -> Response:
    if (name := request.path_params["name"]) not in _ASSETS:
        return Response(status_code=404, headers=HEADERS)
    # During a rollout, an old gateway may be asked for a new one's version.
    is_this_version = f"{request.url.path}?{request.url.query}" == _asset_url(name)
    kept = {"Cache-Control": "max-age=31536000, immutable"} if is_this_version else {}
    return Response(_asset(name), headers=HEADERS | kept, media_type=_ASSETS[name])


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {each.__name__: each for each in _FILTERS}
    templates.globals.update(url=wording.url, asset=_asset_url, nonce=lambda: secrets.token_hex(8))
    return templates


def rendered(template: str, values: dict[str, Any], status: int = 200) -> Response:
    page = _templates().get_template(template).render(values)
    return Response(page.encode(errors="replace"), status, media_type="text/html")
