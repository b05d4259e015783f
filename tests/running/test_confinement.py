"""The runtime's process reaches no network, and no files but its own.

The real process is started with a stand-in for tract, which does what a corrupted runtime might try.
"""

import json
import socket
import sqlite3
import sys
from contextlib import closing

import onnx
import pytest

from onnxray.running import RuntimeProcess
from onnxray.running.runtimes.base import LoadOptions, RuntimeFailure
from tests.running.models import layers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux confines it.")

_STAND_IN = """
import json, os, pathlib, socket, sqlite3, subprocess, sys, tempfile

class TractError(Exception):
    pass

def version():
    return "0"

class onnx:
    def load(self, model):
        outcomes = {}
        for name, code in json.loads(pathlib.Path(model).read_text()).items():
            try:
                exec(code, globals() | {"model": model})
                outcomes[name] = "done"
            except (OSError, sqlite3.Error, subprocess.SubprocessError):
                outcomes[name] = "denied"
        raise TractError(json.dumps(outcomes))
"""


@pytest.fixture
def outcomes_of(tmp_path, monkeypatch):
    """The service's data lies in a folder on Python's path, as it does under `python -m`."""
    (tmp_path / "tract").mkdir()
    (tmp_path / "tract/__init__.py").write_text(_STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)

    def attempt(attempts, confines=True):
        (tmp_path / "model").write_text(json.dumps(attempts))
        process = RuntimeProcess("tract", scratch=tmp_path)
        process._confines = confines
        with process, pytest.raises(RuntimeFailure) as raised:
            process.load(tmp_path / "model", LoadOptions())
        if confines and not process.is_confined:
            pytest.skip("This kernel has no Landlock.")
        return json.loads(raised.value.message)

    return attempt


def test_it_reaches_neither_the_database_nor_a_listener(outcomes_of, tmp_path):
    database, unix_path = str(tmp_path / "onnxray.db"), str(tmp_path / "s")
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("create table tokens (digest)")
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX) as unix,
    ):
        udp.bind(("127.0.0.1", 0))
        unix.bind(unix_path)
        unix.listen()
        attempts = {
            "read": f"open({database!r}, 'rb').read()",
            "query": f"sqlite3.connect({database!r}).execute('select * from tokens')",
            "read in a child": f"subprocess.run(['cat', {database!r}], check=True)",
            "list": f"os.listdir({str(tmp_path)!r})",
            "link": f"os.link({database!r}, tempfile.gettempdir() + '/hard')",
            "symbolic link": f"os.symlink({database!r}, tempfile.gettempdir() + '/soft')",
            "chmod": f"os.chmod({database!r}, 0o644)",
            "parent's environment": "open(f'/proc/{os.getppid()}/environ').read(1)",
            "change the stored model": "open(model, 'a').close()",
            "tcp": f"socket.create_connection({tcp.getsockname()})",
            "udp": f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            "unix": f"socket.socket(socket.AF_UNIX).connect({unix_path!r})",
        }
        assert outcomes_of(attempts) == dict.fromkeys(attempts, "denied")
        tcp.setblocking(False)
        with pytest.raises(BlockingIOError):
            tcp.accept()
        assert outcomes_of(attempts, confines=False) == dict.fromkeys(attempts, "done")


def test_it_has_its_scratch_folder_and_its_libraries(outcomes_of, tmp_path):
    attempts = {"write": "tempfile.TemporaryFile().write(b'x')", "import": "import decimal, numpy.fft"}
    assert outcomes_of(attempts) == dict.fromkeys(attempts, "done")
    assert not list(tmp_path.glob("onnxray-*"))


def test_a_model_is_shown_only_while_it_is_loaded(tmp_path):
    onnx.save(layers(1), tmp_path / "model.onnx")
    (tmp_path / "beside").touch()
    with RuntimeProcess(scratch=tmp_path) as process:
        with process.load(tmp_path / "model.onnx", LoadOptions()):
            assert [path.name for path in tmp_path.glob("onnxray-*/models/*/*")] == ["model.onnx"]
        assert not list(tmp_path.glob("onnxray-*/*/*"))
