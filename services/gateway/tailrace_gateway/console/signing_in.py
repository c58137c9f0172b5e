"""The session's cookie, how a browser comes by it, and what keeps other sites from using it."""

import hmac
import re
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from tailrace.errors import AccessDenied, RequestError, TailraceError
from tailrace_gateway.console.passes import LINK, SESSION, Pass, Passes, derived
from tailrace_gateway.console.rendering import rendered
from tailrace_gateway.console.visit import Page, Visit, go_to
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.identity import unauthenticated
from tailrace_gateway.routing import body_of

COOKIE = "tailrace_session"
SECURE_COOKIE = f"__Host-{COOKIE}"
"""Under this name, no other host of the domain can set it."""

_MAX_FORM_BYTES = 4 << 20
_MAX_SIGN_IN_BYTES = 64 << 10
_MAX_FIELDS = 500
_OWN_PAGE = re.compile(r"/[a-z][!-\[\]-~]*")
_SPENT = "That link has been used, or has expired. `tailrace console` prints a new one."


def secret_in(request: Request) -> str:
    """Where HTTPS is known to be in use, a cookie that another host could have set is ignored."""
    plain = "" if _is_secure(request) else request.cookies.get(COOKIE, "")
    return request.cookies.get(SECURE_COOKIE, plain)


def _is_secure(request: Request) -> bool:
    """Behind a proxy only the browser knows the scheme, and it tells it only with a form."""
    return request.headers.get("origin", "").startswith("https:")


async def session_of(gateway: Gateway, request: Request) -> Pass | None:
    secret = secret_in(request)
    return await Passes(gateway.pool).look(SESSION, secret) if secret else None


def csrf_token(secret: str) -> str:
    return derived(secret, "csrf").hex()


async def form_in(request: Request, csrf: str | None) -> dict[str, str]:
    """Only from one of the console's own pages. Signing in has no session, and so no token."""
    headers = request.headers
    if "sec-fetch-site" in headers:
        is_own = headers["sec-fetch-site"] == "same-origin"
    else:  # Browsers send that header only over HTTPS and to loopback.
        is_own = headers.get("origin", "").partition("://")[2] == headers.get("host")
    if not is_own:
        raise AccessDenied("This form was not sent from the console's own page.")
    body = await body_of(request, _MAX_FORM_BYTES if csrf else _MAX_SIGN_IN_BYTES)
    try:
        fields = parse_qsl(body.decode(), True, errors="strict", max_num_fields=_MAX_FIELDS)
    except ValueError:
        raise RequestError("The form cannot be read.") from None
    form = {name: value.replace("\r\n", "\n") for name, value in fields}
    if csrf and not hmac.compare_digest(form.pop("csrf", "").encode(), csrf.encode()):
        raise AccessDenied("This form is from another session or tenant. Reload its page.")
    return form


async def sign_in(gateway: Gateway, request: Request) -> Response:
    wanted, error = request.query_params.get("next", ""), None
    if request.method == "POST":
        try:
            form = await form_in(request, None)
            wanted = form.get("next", "")
            onwards = RedirectResponse(wanted if _OWN_PAGE.fullmatch(wanted) else "/runs", 303)
            return await _begun(gateway, request, await _offered(gateway, form), onwards)
        except TailraceError as refusal:
            error = refusal
    values = {"next": wanted, "error": error, "has_session": bool(secret_in(request))}
    return rendered("sign_in.html", values, error.code.http_status if error else 200)


async def _offered(gateway: Gateway, form: dict[str, str]) -> Pass:
    if code := form.get("code"):
        if held := await Passes(gateway.pool).take(LINK, code):
            return held
        raise unauthenticated(_SPENT)
    return Pass(f"Bearer {form.get('token', '').strip()}", None)


async def _begun(gateway: Gateway, request: Request, held: Pass, onwards: Response) -> Response:
    """Always a new secret, so a form from before it, or for another tenant, is refused."""
    try:
        caller = await gateway.identities.identify(held.authorization, held.tenant)
    except AccessDenied:
        raise unauthenticated("That credential is unknown, expired or revoked.") from None
    tenant = caller.acts_for or min(gateway.roster.known, default=None)
    if tenant is None:
        raise RequestError("There is no tenant to show. Add one with `tailrace tenant add`.")
    passes = Passes(gateway.pool)
    secret, _ = await passes.issue(SESSION, Pass(held.authorization, tenant), caller.expires_at)
    await passes.take(SESSION, secret_in(request))
    is_secure = _is_secure(request)
    name = SECURE_COOKIE if is_secure else COOKIE
    # Lax, so that a link in a chat opens its page. No GET changes anything.
    onwards.set_cookie(name, secret, httponly=True, samesite="lax", secure=is_secure)
    return onwards


def without_session(response: Response) -> Response:
    response.delete_cookie(COOKIE, httponly=True)
    response.delete_cookie(SECURE_COOKIE, httponly=True, secure=True)
    return response


async def sign_out(visit: Visit) -> Response:
    await Passes(visit.gateway.pool).take(SESSION, secret_in(visit.request))
    return without_session(go_to("sign-in"))


async def switch_tenant(visit: Visit) -> Response:
    visit.caller.require_operator()
    held = Pass(visit.held.authorization, visit.form.get("tenant", ""))
    return await _begun(visit.gateway, visit.request, held, go_to("runs"))


PAGES = [Page("POST", "/sign-out", sign_out), Page("POST", "/tenant", switch_tenant)]
