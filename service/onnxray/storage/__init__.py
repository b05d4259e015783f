"""Where uploaded files live, each once, under its SHA-256."""

from pathlib import Path
from urllib.parse import unquote, urlsplit

from onnxray.settings import Settings, SettingsError
from onnxray.storage.base import MissingFileError, Storage, StorageError
from onnxray.storage.disk import DiskStorage

__all__ = ["MissingFileError", "Storage", "StorageError", "open_storage"]


def open_storage(settings: Settings) -> Storage:
    data_dir = settings.data_dir.absolute()
    if settings.storage_url is None:
        return DiskStorage(data_dir / "files")
    url = urlsplit(settings.storage_url)
    if url.scheme == "file" and url.netloc in ("", "localhost") and url.path:
        return DiskStorage(Path(unquote(url.path)))
    if url.scheme == "s3" and url.netloc and "@" not in url.netloc:
        from onnxray.storage.s3 import S3Storage  # boto3 is slow to import.

        return S3Storage(url.netloc, url.path.strip("/"), data_dir / "scratch")
    raise SettingsError("ONNXRAY_STORAGE_URL must look like file:///srv/models or s3://bucket/prefix.")
