"""One suite for both kinds of storage."""

import os
import random
import subprocess
import sys
import time
import tracemalloc
from collections import Counter
from contextlib import closing

import pytest

from onnxray.settings import Settings
from onnxray.storage import MissingFileError, StorageError, open_storage
from onnxray.storage import s3 as s3_storage
from onnxray.storage.scratch import Scratch
from tests.service.samples import digest
from tests.support.s3_proxy import S3Proxy


@pytest.fixture
def s3_settings(s3, tmp_path, monkeypatch):
    for variable in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(variable)
    for variable, value in s3.environment.items():
        monkeypatch.setenv(variable, value)
    return Settings(data_dir=tmp_path, storage_url=s3.new_url())


@pytest.fixture(params=["disk", "s3"])
def storage(request, tmp_path):
    on_disk = Settings(storage_url=(tmp_path / "a folder").as_uri())
    return open_storage(request.getfixturevalue("s3_settings") if request.param == "s3" else on_disk)


@pytest.fixture
def proxy(s3, s3_settings, monkeypatch):
    with S3Proxy(s3) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.environment["AWS_ENDPOINT_URL"])
        monkeypatch.setattr(s3_storage, "_PAUSES", [0.01 for _ in s3_storage._PAUSES])
        yield proxy


def put(storage, content, generation=0):
    with storage.scratch.folder() as folder:
        (folder / "file").write_bytes(content)
        storage.put(digest(content), folder / "file", generation)
    return digest(content)


@pytest.mark.parametrize("size", [0, 1000, 40 << 20])
def test_a_file_comes_back_whole(storage, tmp_path, size):
    storage.check()
    content = random.Random(size).randbytes(size)
    key = put(storage, content)
    assert put(storage, content) == key
    with closing(storage.open(key)) as stream:
        assert digest(stream.read(7) + stream.read()) == key
    assert digest(storage.fetch(key, tmp_path).read_bytes()) == key


def test_a_deleted_file_is_missing(storage, tmp_path):
    key, kept = put(storage, b"one"), put(storage, b"two")
    storage.delete(key)
    storage.delete(key)
    with pytest.raises(MissingFileError):
        storage.open(key)
    with pytest.raises(MissingFileError):
        storage.fetch(key, tmp_path)
    assert storage.fetch(kept, tmp_path).read_bytes() == b"two"


def test_a_file_is_found_under_any_generation(storage, tmp_path):
    key, other = put(storage, b"one"), put(storage, b"two", 3)
    put(storage, b"one", 12)
    assert (storage.generations(key), storage.generations(other)) == ({0, 12}, {3})
    storage.delete(key)
    assert storage.fetch(key, tmp_path).read_bytes() == b"one"
    storage.delete(key, 12)
    assert storage.generations(key) == set()
    with pytest.raises(MissingFileError):
        storage.open(key)


def test_a_large_file_is_streamed_both_ways(storage, tmp_path):
    size, key = 200 << 20, "ab" * 32
    put(storage, b"Connect first.")
    tracemalloc.start()
    try:
        with storage.scratch.folder() as folder:
            with (folder / "file").open("wb") as file:
                file.truncate(size)
            storage.put(key, folder / "file")
            assert storage.fetch(key, folder).stat().st_size == size
        with closing(storage.open(key)) as stream:
            assert sum(map(len, iter(lambda: stream.read(1 << 20), b""))) == size
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()
        storage.delete(key)


def test_deleting_aborts_what_a_broken_put_left_in_s3(s3, s3_settings):
    place = {
        "Bucket": "models",
        "Key": s3_settings.storage_url.removeprefix("s3://models/") + "/" + "cd" * 32,
    }
    s3.client().create_multipart_upload(**place)

    def broken():
        return s3.client().list_multipart_uploads(Bucket="models", Prefix=place["Key"]).get("Uploads")

    assert broken()
    storage = open_storage(s3_settings)
    storage.delete("cd" * 32, 1)
    assert storage.generations("cd" * 32) == {0}
    storage.delete("cd" * 32)
    assert not broken()


def test_a_part_of_a_large_upload_may_fail_seven_times(s3_settings, proxy, tmp_path):
    failures = iter([503, 500, 502, 429, 503, 504, 500])
    proxy.intercept = lambda _, path: next(failures, None) if "partNumber=2" in path else None
    storage, content = open_storage(s3_settings), random.Random(0).randbytes(17 << 20)
    assert storage.fetch(put(storage, content), tmp_path).read_bytes() == content
    assert next(failures, None) is None


@pytest.mark.parametrize(
    ("failing", "status", "attempts"),
    [("/models", 503, 2), ("partNumber=2", 403, 1), ("partNumber=2", 503, 8)],
)
def test_a_lasting_failure_ends_a_large_upload(s3_settings, proxy, failing, status, attempts):
    asked = Counter()

    def intercept(_method, path):
        asked[failing in path] += 1
        return status if failing in path else None

    proxy.intercept = intercept
    with pytest.raises(StorageError):
        put(open_storage(s3_settings), bytes(17 << 20))
    assert asked[True] == attempts


def test_the_check_gives_up_on_frozen_s3_within_seconds(s3, s3_settings):
    storage = open_storage(s3_settings)
    storage.check()
    start = time.monotonic()
    with s3.frozen(), pytest.raises(StorageError):
        storage.check()
    assert time.monotonic() - start < 20  # Other requests wait for 30 s, twice.
    storage.check()


def test_credentials_that_may_not_list_are_told_what_they_lack(s3, s3_settings, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.KEY_WITHOUT_LISTING)
    storage = open_storage(s3_settings)
    for call in (storage.check, lambda: storage.fetch("ab" * 32, tmp_path)):
        with pytest.raises(StorageError, match="s3:ListBucket"):
            call()


def test_a_missing_bucket_is_a_failure_and_not_a_missing_file(s3_settings, tmp_path):
    with pytest.raises(StorageError):
        open_storage(Settings(data_dir=tmp_path, storage_url="s3://absent")).fetch("ab" * 32, tmp_path)


def test_wrong_credentials_are_a_failure(s3_settings, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StorageError):
        put(open_storage(s3_settings), b"x")


def test_only_a_dead_process_loses_its_scratch_folder(tmp_path):
    script = (
        "import os, pathlib, sys; from onnxray.storage.scratch import Scratch\n"
        "with Scratch(pathlib.Path(sys.argv[1])).folder(): os._exit(0)"
    )
    with Scratch(tmp_path).folder() as live:
        subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
        assert len(list(tmp_path.glob("work-*"))) == 2
        Scratch(tmp_path).clean()
        assert list(tmp_path.glob("work-*")) == [live]
