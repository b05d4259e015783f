"""Files in an S3-compatible bucket. The endpoint and credentials come from the usual AWS_* variables."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ConnectTimeoutError, ReadTimeoutError

from onnxray.storage.base import MissingFileError, StorageError, disk_errors
from onnxray.storage.scratch import Scratch

# More attempts for the parts of a large transfer, where one failure in thousands would waste all the rest.
#
# Other requests keep their two attempts. Every transfer starts with one of those, so an outage is reported early.


# Seconds to wait after each failed attempt, which makes eight attempts in all.
_PAUSES = (0.25, 0.5, 1, 2, 4, 4, 4)


def retry_parts(client: Any, check: Callable[[], None]) -> None:
    """Add the rule to a boto3 client. `check` raises StorageError if storage does not answer promptly."""

    def pause(attempts: int, response: Any, caught_exception: Exception | None, **_: Any) -> float | None:
        if attempts > len(_PAUSES) or not (caught_exception or _is_passing_failure(*response)):
            return None
        # These attempts are slow, so they are repeated only if storage as a whole still answers.
        if isinstance(caught_exception, ConnectTimeoutError | ReadTimeoutError):
            try:
                check()
            except StorageError:
                return None
        return _PAUSES[attempts - 1]

    def pause_for_range(request_dict: dict[str, Any], **details: Any) -> float | None:
        return pause(**details) if "Range" in request_dict["headers"] else None

    client.meta.events.register("needs-retry.s3.UploadPart", pause)
    client.meta.events.register("needs-retry.s3.CompleteMultipartUpload", pause)
    client.meta.events.register("needs-retry.s3.GetObject", pause_for_range)


def _is_passing_failure(http_response: Any, parsed: dict[str, Any]) -> bool:
    status = http_response.status_code
    return bool(status >= 500 or status == 429 or parsed.get("Error", {}).get("Code") == "RequestTimeout")


T = TypeVar("T")


def _config(read_seconds: int, attempts: int) -> Config:
    return Config(
        connect_timeout=3,
        read_timeout=read_seconds,
        retries={"mode": "standard", "total_max_attempts": attempts},
        max_pool_connections=64,
        # Many compatible servers do not take the checksum trailers that boto3 sends by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )


_USUAL = _config(read_seconds=30, attempts=2)
_QUICK = _config(read_seconds=3, attempts=1)
# If a second attempt at a delete succeeded, the first could still be on its way, and nobody would know.
_ONCE = _config(read_seconds=30, attempts=1)
_TRANSFER = TransferConfig(multipart_threshold=16 << 20, multipart_chunksize=16 << 20, max_concurrency=4)

# S3 refuses these without ListBucket: the first two only for a missing key, in place of a 404.
_NEED_LISTING = ("HeadObject", "GetObject", "HeadBucket", "ListObjectsV2")
_LISTING_ADVICE = (
    "Check the credentials, and that they have s3:ListBucket on the bucket with no condition on the prefix."
)


class S3Storage:
    def __init__(self, bucket: str, prefix: str, scratch: Path) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self._connecting = threading.Lock()
        self._session: Any = None
        self._clients: dict[Config, Any] = {}
        self.scratch = Scratch(scratch)

    def put(self, key: str, source: Path, generation: int = 0) -> None:
        name = self._name(key, generation)
        try:
            with self._calling(wanted=key) as client:
                client.head_object(Bucket=self._bucket, Key=name)
        except MissingFileError:
            with self._calling() as client:
                client.head_bucket(Bucket=self._bucket)  # A missing bucket answers a HEAD in the same way.
                client.upload_file(str(source), self._bucket, name, Config=_TRANSFER)

    def open(self, key: str) -> IO[bytes]:
        body: IO[bytes] = self._read(key, lambda client, **place: client.get_object(**place)["Body"])
        return body

    def fetch(self, key: str, folder: Path) -> Path:
        path = folder / key
        if not path.exists():
            self._read(
                key,
                lambda client, **place: client.download_file(**place, Filename=str(path), Config=_TRANSFER),
            )
        return path

    def generations(self, key: str) -> set[int]:
        return self._generations_among(self._objects(key) + self._broken_uploads(key))

    def delete(self, key: str, generation: int = 0) -> None:
        name = self._name(key, generation)
        with self._calling(_ONCE) as client:
            client.delete_object(Bucket=self._bucket, Key=name)
        for upload in self._broken_uploads(key):
            if upload["Key"] == name:
                with self._calling() as client, suppress(client.exceptions.NoSuchUpload):
                    client.abort_multipart_upload(Bucket=self._bucket, Key=name, UploadId=upload["UploadId"])

    def check(self) -> None:
        with self._calling(_QUICK) as client:
            client.head_bucket(Bucket=self._bucket)
            client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)

    def _name(self, key: str, generation: int) -> str:
        return f"{self._prefix}{key}.{generation}" if generation else f"{self._prefix}{key}"

    def _read(self, key: str, read: Callable[..., T]) -> T:
        """Call `read` on generation 0, or on the highest generation if that is missing."""
        with suppress(MissingFileError), self._calling(wanted=key) as client:
            return read(client, Bucket=self._bucket, Key=self._name(key, 0))
        generations = self._generations_among(self._objects(key))
        if not generations:
            raise MissingFileError(key)
        with self._calling(wanted=key) as client:
            return read(client, Bucket=self._bucket, Key=self._name(key, max(generations)))

    def _objects(self, key: str) -> list[dict[str, Any]]:
        with self._calling() as client:
            listing = client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix + key)
        return list(listing.get("Contents", []))

    def _broken_uploads(self, key: str) -> list[dict[str, Any]]:
        with self._calling() as client:
            listing = client.list_multipart_uploads(Bucket=self._bucket, Prefix=self._prefix + key)
        return list(listing.get("Uploads", []))

    @staticmethod
    def _generations_among(entries: list[dict[str, Any]]) -> set[int]:
        matches = [re.search(r"[0-9a-f]{64}(?:\.(\d+))?$", entry["Key"]) for entry in entries]
        return {int(match[1] or 0) for match in matches if match}

    @contextmanager
    def _calling(self, config: Config = _USUAL, wanted: str | None = None) -> Iterator[Any]:
        """Give a client, and translate its errors. A 404 means that `wanted` is missing."""
        try:
            with disk_errors():
                yield self._client(config)
        except ClientError as error:
            code = error.response["Error"].get("Code")
            if wanted and code in ("404", "NoSuchKey"):
                raise MissingFileError(wanted) from None
            if code in ("403", "AccessDenied") and error.operation_name in _NEED_LISTING:
                raise StorageError(f"{error}. {_LISTING_ADVICE}") from error
            raise StorageError(str(error)) from error
        except (BotoCoreError, Boto3Error) as error:
            raise StorageError(str(error)) from error

    def _client(self, config: Config) -> Any:
        """Made on first use, and so after any fork."""
        with self._connecting:
            if config not in self._clients:
                self._session = self._session or boto3.Session()
                self._clients[config] = self._session.client("s3", config=config)
                retry_parts(self._clients[config], self.check)
            return self._clients[config]
