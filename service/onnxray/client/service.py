"""Requests to an onnxray service's API. Every one that this package sends is safe to repeat."""

from __future__ import annotations

import json
import math
import netrc
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from onnxray.client.errors import RequestError
from onnxray.client.progress import Wait
from onnxray.client.routing import basic_credentials
from onnxray.client.transport import Body, HttpClient, Response, with_retries
from onnxray.text.plain import STYLES_HEADER, shows_styles

Parameters = Sequence[tuple[str, str]]
Json = dict[str, Any]

HOLD_SECONDS = 10  # How long the service may hold one request, and so how late a change of state is shown.
_ANSWER_SECONDS = 300


def version_path(name: str, ref: str, kind: str = "model") -> str:
    """`kind` is "model" or "bundle"."""
    return f"/{kind}s/{name}/versions/{quote(ref, safe='')}"


class Client:
    def __init__(self, url: str, token: str | None, retries: int = 0, scope: str = "write") -> None:
        """`scope` is the kind of token that the caller needs, for the advice when there is none."""
        self.url = url
        self._token, self._retries, self._scope = token, retries, scope
        credentials = f"Bearer {token}" if token else _netrc_credentials(url)
        headers = {"Authorization": credentials} if credentials else {}
        if shows_styles():
            headers[STYLES_HEADER] = "true"
        self.http = HttpClient(headers, self._explain)

    def fetch(
        self,
        fields: Sequence[str],
        method: str,
        path: str,
        parameters: Parameters = (),
        body: Body | None = None,
        wait: Wait | None = None,
    ) -> Json:
        """Returns the answer's JSON object, which must have these fields."""
        document = _object_with(fields, self.request(method, path, parameters, body, wait))
        if document is None:
            wanted = ", ".join(fields)
            raise RequestError(f"{self.url} does not answer like an onnxray service: no JSON with {wanted}.")
        return document

    def request(
        self,
        method: str,
        path: str,
        parameters: Parameters = (),
        body: Body | None = None,
        wait: Wait | None = None,
    ) -> Response:
        """Returns a successful response, or raises RequestError once the retries are used up.

        With `wait`, the service may hold the request, and work that is pending uses up time, not retries.
        """

        def send() -> Response:
            while True:
                sent = time.monotonic()
                held = [("wait", str(math.ceil(min(HOLD_SECONDS, wait.remaining))))] if wait else []
                query = urlencode([*parameters, *held], errors="backslashreplace")
                try:
                    return self.http.send(method, f"{self.url}/api/v1{path}?{query}", body, _ANSWER_SECONDS)
                except RequestError as error:
                    if wait and error.code == "run_pending" and not wait.remaining:
                        raise RequestError(
                            f"There is no verdict after {wait.seconds} s. {error.message} "
                            "Check that a worker is up and takes runs, or raise --timeout."
                        ) from None
                    if not (wait and wait.remaining and error.code in ("run_pending", "result_pending")):
                        raise
                    wait.report(error.message)
                pause_after(sent)

        return with_retries(send, self._retries)

    def _explain(self, response: Response) -> RequestError:
        if response.status < 400 and "Location" in response.headers:
            return response.as_error(
                f"{self.url} redirects to {response.headers['Location']}. Correct --url."
            )
        problem = _object_with(("code", "detail"), response)
        if problem is None:
            answered = f"{self.url} answered {response.status} {response.reason}"
            return response.as_error(f"{answered}, and not as onnxray does: a proxy, or a wrong URL?")
        if response.status == 401 and not self._token:
            problem["detail"] = (
                "The service needs a token. Set ONNXRAY_TOKEN to one that was made where the service runs, "
                f"with `onnxray token create NAME --scope {self._scope}`."
            )
        return response.as_error(str(problem["detail"]), str(problem["code"]))


def pause_after(sent: float) -> None:
    """Keeps to one request a second, since a busy service answers without waiting."""
    time.sleep(max(0, sent + 1 - time.monotonic()))


def _object_with(fields: Sequence[str], response: Response) -> Json | None:
    try:
        document = json.loads(response.content)
    except ValueError:
        return None
    return document if isinstance(document, dict) and all(name in document for name in fields) else None


def _netrc_credentials(url: str) -> str | None:
    """Returns the password of a proxy in front of an open service, if ~/.netrc has one."""
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        path = os.environ.get("NETRC") or os.path.expanduser("~/.netrc")
        if entry := netrc.netrc(path).authenticators(urlsplit(url).hostname or ""):
            return basic_credentials(entry[0], entry[2] or "")
    return None
