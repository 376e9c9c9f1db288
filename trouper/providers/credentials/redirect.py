"""Where a browser is sent at the end of an OAuth login."""

import time
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer
from urllib.parse import parse_qsl, urlsplit

from trouper.errors import AuthError, UsageError


class _Handler(BaseHTTPRequestHandler):
    server: "Redirect"
    timeout = 2  # Browsers open connections that they never use.

    def do_GET(self) -> None:
        query = dict(parse_qsl(urlsplit(self.path).query))
        if query.get("state") != self.server.state:  # Any page can send a browser here.
            self.send_error(400, "This is not the login that Trouper is waiting for")
            return
        self.server.answer = query
        self.send_response(200)
        self.send_header("content-type", "text/plain")
        self.end_headers()
        self.wfile.write(b"You can close this page and go back to the terminal.")

    def log_message(self, *_: object) -> None:
        """The line would hold the code."""


class Redirect(TCPServer):
    allow_reuse_address = True
    timeout = 1

    def __init__(self, port: int, state: str) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise UsageError(f"Cannot listen on the redirect_port, {port}: {error.strerror}.") from None
        self.url = f"http://127.0.0.1:{self.server_address[1]}/callback"
        self.state = state
        self.answer: dict[str, str] = {}

    def wait(self, seconds: float) -> dict[str, str]:
        deadline = time.monotonic() + seconds
        while not self.answer:
            if time.monotonic() > deadline:
                raise AuthError(f"The browser did not come back within {seconds / 60:g} minutes. Log in again.")
            self.handle_request()
        return self.answer
