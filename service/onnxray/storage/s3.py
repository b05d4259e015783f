"""Files in an S3-compatible bucket. The endpoint and credentials come from the usual AWS_* variables."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from onnxray.storage.base import MissingFileError, StorageError, disk_errors
from onnxray.storage.scratch import Scratch

_CLIENT = Config(
    connect_timeout=3,
    read_timeout=30,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=64,
    # Many compatible servers do not take the checksum trailers that boto3 sends by default.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_TRANSFER = TransferConfig(multipart_threshold=16 << 20, multipart_chunksize=16 << 20, max_concurrency=4)


class S3Storage:
    def __init__(self, bucket: str, prefix: str, scratch: Path) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self._connecting = threading.Lock()
        self._client: Any = None
        self.scratch = Scratch(scratch)

    def put(self, key: str, source: Path) -> None:
        try:
            with self._calling(key) as client:
                client.head_object(Bucket=self._bucket, Key=self._prefix + key)
        except MissingFileError:
            with self._calling() as client:
                client.upload_file(str(source), self._bucket, self._prefix + key, Config=_TRANSFER)

    def open(self, key: str) -> IO[bytes]:
        with self._calling(key) as client:
            body: IO[bytes] = client.get_object(Bucket=self._bucket, Key=self._prefix + key)["Body"]
        return body

    def fetch(self, key: str, folder: Path) -> Path:
        path = folder / key
        if not path.exists():
            with self._calling(key) as client:
                client.download_file(self._bucket, self._prefix + key, str(path), Config=_TRANSFER)
        return path

    def delete(self, key: str) -> None:
        with self._calling() as client:
            client.delete_object(Bucket=self._bucket, Key=self._prefix + key)
            broken = client.list_multipart_uploads(Bucket=self._bucket, Prefix=self._prefix + key)
            for upload in broken.get("Uploads", []):
                client.abort_multipart_upload(
                    Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                )

    def check(self) -> None:
        with self._calling() as client:
            client.head_bucket(Bucket=self._bucket)

    @contextmanager
    def _calling(self, wanted: str | None = None) -> Iterator[Any]:
        """The client, made on first use and so after any fork. A 404 means that `wanted` is missing."""
        try:
            with self._connecting:
                self._client = self._client or boto3.Session().client("s3", config=_CLIENT)
            with disk_errors():
                yield self._client
        except ClientError as error:
            if wanted and error.response["Error"].get("Code") in ("404", "NoSuchKey"):
                self.check()  # A missing bucket answers a HEAD in the same way.
                raise MissingFileError(wanted) from None
            raise StorageError(str(error)) from error
        except (BotoCoreError, Boto3Error) as error:
            raise StorageError(str(error)) from error
