"""Download a model and its data files from an hf:// or https:// address. The service never uses this."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from onnxray import __version__
from onnxray.client.transport import RETRYABLE_STATUSES
from onnxray.library.errors import ArgumentError, MachineFailedError
from onnxray.modelfile.locations import normalise_location
from onnxray.modelfile.skeleton import read_skeleton
from onnxray.report import ModelError

_HUB_ADDRESS = re.compile(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", re.IGNORECASE)
_TIMEOUT_SECONDS = 60  # Of silence.
_RETRIES = 3
_CHUNK_BYTES = 1 << 20


class _NotFoundError(ArgumentError):
    """The server has no such file."""


def is_address(text: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", text) is not None


def without_secrets(address: str) -> str:
    """Returns the address with no password and no query, which may be a signature, for messages and reports."""
    if address.lower().startswith("hf://"):
        return address
    return re.sub(r"://[^/]*@", "://", re.split("[?#]", address)[0], count=1)


def download(address: str, folder: Path) -> Path:
    """Returns the model's file, with its data files beside it. Raises ArgumentError or MachineFailedError.

    The Hub's files go to its usual cache, and others into `folder`. A data file that the server lacks is left
    out, so the analysis reports it as it does for a local model.
    """
    scheme = address.partition(":")[0].lower()
    if scheme not in ("hf", "https"):
        raise ArgumentError(f"{without_secrets(address)}: an address starts with hf:// or https://.")
    return _from_hub(address) if scheme == "hf" else _from_web(address, folder)


def _data_locations(model: Path) -> list[str]:
    """Returns those that lie within the model's folder. An archive, or a file that is no model, has none."""
    try:
        return sorted(set(filter(None, map(normalise_location, read_skeleton(model).locations))))
    except ModelError:
        return []


def _from_hub(address: str) -> Path:
    match = _HUB_ADDRESS.fullmatch(address)
    if not match or normalise_location(match[3]) != match[3]:
        raise ArgumentError(f"{address}: write hf://OWNER/REPO/PATH, or hf://OWNER/REPO@REVISION/PATH.")
    repository, name = match[1], PurePosixPath(match[3])
    model = _hub_file(repository, unquote(match[2] or "main"), name)
    commit = model.parents[len(name.parts) - 1].name  # So that a push in between cannot mix two versions.
    for location in _data_locations(model):
        with suppress(_NotFoundError):
            _hub_file(repository, commit, name.parent / location)
    return model


def _hub_file(repository: str, revision: str, name: PurePosixPath) -> Path:
    # The variable serves a first import and the Xet library, and the constant a program that has imported it.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants, errors, hf_hub_download

    constants.HF_HUB_DISABLE_TELEMETRY = True
    failed = f"hf://{repository}/{name} could not be downloaded"
    try:
        return Path(hf_hub_download(repository, str(name), revision=revision))
    except errors.RemoteEntryNotFoundError:
        raise _NotFoundError(f"{failed}: the repository has no such file.") from None
    except errors.RevisionNotFoundError:
        raise ArgumentError(f'{failed}: the repository has no revision "{revision}".') from None
    except errors.RepositoryNotFoundError:
        remedy = "If it is private or gated, set HF_TOKEN."
        raise ArgumentError(f"{failed}: the repository was not found. {remedy}") from None
    except errors.HFValidationError as error:
        raise ArgumentError(f"{failed}: {error}") from None
    except Exception as error:  # Its HTTP and Xet libraries raise errors of their own.
        raise MachineFailedError(f"{failed}: {_first_cause(error)}") from None


def _from_web(address: str, folder: Path) -> Path:
    import requests
    from requests.adapters import HTTPAdapter
    from urllib3 import Retry  # From release 2 on, it also refuses a body that is cut short.

    with _web_errors(address), requests.Session() as session:
        session.headers["User-Agent"] = f"onnxray/{__version__}"
        retry = Retry(
            _RETRIES, backoff_factor=0.25, status_forcelist=RETRYABLE_STATUSES, raise_on_status=False
        )
        session.mount("https://", HTTPAdapter(max_retries=retry))
        session.hooks["response"].append(_refuse_plain_redirect)
        parts = urlsplit(address)
        name = PurePosixPath(normalise_location(unquote(parts.path).lstrip("/")) or "model.onnx").name
        _save(session, address, folder / name)
        for location in _data_locations(folder / name):
            path = f"{parts.path.rpartition('/')[0]}/{quote(location)}"
            if location != name:
                with suppress(_NotFoundError):
                    _save(session, parts._replace(path=path).geturl(), folder / location)
        return folder / name


def _save(session: Any, address: str, path: Path) -> None:
    with _web_errors(address), session.get(address, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if response.status_code != 200:
            kind: type[Exception] = _NotFoundError if response.status_code == 404 else ArgumentError
            if response.status_code in RETRYABLE_STATUSES:
                kind = MachineFailedError
            raise kind(f"{without_secrets(address)} could not be downloaded: HTTP {response.status_code}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(response.iter_content(_CHUNK_BYTES))


def _refuse_plain_redirect(response: Any, **_: object) -> None:
    if (
        response.is_redirect
        and urlsplit(urljoin(response.url, response.headers["Location"])).scheme != "https"
    ):
        raise ArgumentError(f"{without_secrets(response.url)} redirects to an address that is not https.")


@contextmanager
def _web_errors(address: str) -> Iterator[None]:
    """The library's own messages quote the whole address, so only their first cause is passed on."""
    failed = f"{without_secrets(address)} could not be downloaded"
    try:
        yield
    except (ArgumentError, MachineFailedError):
        raise
    except (OSError, ValueError) as error:
        if isinstance(error, ValueError):
            raise ArgumentError(f"{failed}: it is not a valid address.") from None
        raise MachineFailedError(f"{failed}: {_first_cause(error)}") from None


def _first_cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return re.sub(r"\?\S+", "", str(error)) or type(error).__name__  # A redirect's query is a signature.
