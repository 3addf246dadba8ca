"""Middleware that rejects other users, other origins and oversized uploads."""

import secrets
from collections.abc import Collection

from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.types import Message as ASGIMessage

from inkfit import limits
from inkfit.i18n import Message
from inkfit.studio.payloads import serialize_error

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Permissions-Policy": "camera=(self), microphone=()",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


class SecurityMiddleware:
    """Every path except `public_paths` requires `token`."""

    def __init__(self, app: ASGIApp, token: str, public_paths: Collection[str]) -> None:
        self.app, self._token, self._public_paths = app, token.encode(), public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        # Uploads must not remain in the browser's disk cache after they are erased.
        cache_control = "no-store" if scope["path"].startswith("/api/read/") else "no-cache"

        async def send_with_headers(message: ASGIMessage) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(
                    _SECURITY_HEADERS | {"Cache-Control": cache_control}
                )
            await send(message)

        app = self.app
        if rejection := _check_headers(Headers(scope=scope)):
            app = JSONResponse(serialize_error(rejection[1]), rejection[0])
        elif scope["path"] not in self._public_paths and not self._has_valid_token(scope):
            app = JSONResponse(serialize_error(Message("studio.invalid_token")), 403)
        await app(scope, receive, send_with_headers)

    def _has_valid_token(self, scope: Scope) -> bool:
        # Not a cookie: browsers send a host's cookies to every port, including other users'.
        header = Headers(scope=scope).get("authorization", "").partition(" ")[2]
        token = QueryParams(scope["query_string"]).get("token", header)
        return secrets.compare_digest(token.encode(), self._token)


def _check_headers(headers: Headers) -> tuple[int, Message] | None:
    """Return the HTTP status and the reason if the request must be rejected."""
    host = headers.get("host", "")
    # DNS rebinding can direct another site's requests here, but cannot forge these headers.
    if host.partition(":")[0] not in _LOOPBACK_HOSTS:
        return 403, Message("studio.foreign_host")
    if headers.get("origin", f"http://{host}") != f"http://{host}":
        return 403, Message("studio.foreign_origin")
    if "transfer-encoding" in headers:
        return 411, Message("studio.length_required")
    if int(headers.get("content-length", 0)) > limits.MAX_UPLOAD_BYTES:
        return 413, Message("studio.upload_too_large", megabytes=limits.MAX_UPLOAD_BYTES >> 20)
    return None
