"""HTTP requests and the rule for repeating them, for the service, the code hosts and the runner alike.

No redirect is followed, so a token goes only to the address that it was meant for.
"""

from __future__ import annotations

import http.client
import json
import random
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol, TypeVar
from urllib.parse import urlsplit

from onnxray import __version__
from onnxray.client.errors import RequestError
from onnxray.client.progress import note
from onnxray.client.routing import route

T = TypeVar("T")

RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)
_CONNECT_SECONDS = 30
_CHUNK_BYTES = 1 << 18


class Stream(Protocol):
    """A body that is read as it is sent. Each iteration starts afresh, so that a request can be repeated."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[bytes]: ...


@dataclass(frozen=True)
class Body:
    content: bytes | Stream
    content_type: str = "application/json"


def json_body(document: object) -> Body:
    return Body(json.dumps(document).encode())


@dataclass(frozen=True)
class Response:
    status: int
    reason: str
    headers: http.client.HTTPMessage
    content: bytes

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")

    def as_error(self, message: str, code: str | None = None) -> RequestError:
        wait = self.headers.get("Retry-After", "")
        is_retryable = self.status in RETRYABLE_STATUSES
        return RequestError(message, self.status, code, is_retryable, int(wait) if wait.isdecimal() else 0)


@dataclass(frozen=True)
class HttpClient:
    """Sends each request once, on a connection of its own, so any thread may use it.

    A request raises RequestError if its status is 300 or more, or after `seconds` of silence.
    """

    headers: Mapping[str, str]
    explain: Callable[[Response], RequestError]  # Makes the error for such a status.

    def send(self, method: str, url: str, body: Body | None, seconds: float) -> Response:
        with self._open(method, url, body, seconds) as stream:
            return _read(stream)

    def download(self, url: str, seconds: float) -> Iterator[bytes]:
        """Yields the response's body in chunks."""
        with self._open("GET", url, None, seconds) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                yield chunk
            if stream.length:  # Unlike a whole read, a read by size takes a lost connection for the end.
                raise ConnectionError("the download was cut off")

    @contextmanager
    def _open(
        self, method: str, url: str, body: Body | None, seconds: float
    ) -> Iterator[http.client.HTTPResponse]:
        headers = {"User-Agent": f"onnxray/{__version__}", **self.headers}
        if body:
            headers |= {"Content-Type": body.content_type, "Content-Length": str(len(body.content))}
        address = urlsplit(url)
        unreachable = f"Cannot reach {address.scheme}://{address.netloc}"
        try:
            connection, target, proxy_headers = route(address)
            with closing(connection):
                connection.timeout = min(_CONNECT_SECONDS, seconds)
                connection.connect()
                connection.sock.settimeout(seconds)
                # A server that refuses a large body answers early and hangs up. Its answer can still be read.
                with suppress(ConnectionError, ssl.SSLEOFError):
                    connection.request(
                        method, target, body.content if body else None, headers | proxy_headers
                    )
                with connection.getresponse() as stream:
                    if stream.status >= 300:
                        raise self.explain(_read(stream))
                    yield stream
        except ssl.SSLCertVerificationError as error:
            advice = "Name your CA's file in REQUESTS_CA_BUNDLE."
            raise RequestError(f"{unreachable}: {error.strerror}. {advice}") from None
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise RequestError(f"{unreachable}: {cause}.", is_retryable=True) from None


def _read(stream: http.client.HTTPResponse) -> Response:
    return Response(stream.status, stream.reason, stream.headers, stream.read())


def with_retries(
    request: Callable[[], T],
    retries: int | None,
    longest_pause: float = 60,
    report: Callable[[RequestError], None] | None = None,
) -> T:
    """Calls `request` again after each retryable error, with growing pauses. `retries=None` never gives up.

    Each retry is noted on standard error, unless `report` is given to do that.
    """
    done, backoff = 0, 0.5
    while True:
        try:
            return request()
        except RequestError as error:
            if not error.is_retryable or done == retries:
                raise
            pause = max(backoff * random.uniform(1, 1.5), min(error.retry_after, longest_pause))
            done, backoff = done + 1, min(2 * backoff, longest_pause)
            if report:
                report(error)
            else:
                note(f"{error} Retry {done} of {retries} in {pause:.1f} s.")
        time.sleep(pause)
