"""One suite for both kinds of storage."""

import os
import random
import subprocess
import sys
import tracemalloc
from contextlib import closing

import pytest

from onnxray.settings import Settings
from onnxray.storage import MissingFileError, StorageError, open_storage
from onnxray.storage.scratch import Scratch
from tests.service.samples import digest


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


def put(storage, content):
    with storage.scratch.folder() as folder:
        (folder / "file").write_bytes(content)
        storage.put(digest(content), folder / "file")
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
    open_storage(s3_settings).delete("cd" * 32)
    assert not broken()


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
