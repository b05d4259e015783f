"""The runtime's process reaches no network, and no files but its own.

The real process is started with a stand-in for tract, which does what a corrupted runtime might try.
"""

import ctypes
import errno
import json
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec

import onnx
import pytest
from click.testing import CliRunner

from onnxray.cli.main import cli
from onnxray.running import RuntimeProcess
from onnxray.running.runtimes.base import LoadOptions, RuntimeFailure
from onnxray.running.session import confinement
from onnxray.running.session.client import MachineError
from tests.running.models import layers
from tests.support.runtimes import require_runtime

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
        process = RuntimeProcess("tract", scratch=tmp_path, unconfined=not confines)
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


@pytest.fixture
def needy_driver(tmp_path, monkeypatch):
    """WebGPU's plugin behind a driver that reads a file: one in its own folder, unless `wanted` names another."""
    require_runtime("webgpu")
    real = find_spec("onnxruntime_ep_webgpu").origin
    package = tmp_path / "onnxruntime_ep_webgpu"
    package.mkdir()
    (package / "wanted").write_text(str(package / "wanted"))
    (package / "__init__.py").write_text(f"""
import runpy
real = runpy.run_path({real!r})
get_ep_name = real["get_ep_name"]

def get_library_path():
    open(open({str(package / "wanted")!r}).read())
    return real["get_library_path"]()
""")
    monkeypatch.syspath_prepend(tmp_path)
    onnx.save(layers(1), tmp_path / "model.onnx")
    return package / "wanted"


def test_a_driver_that_needs_more_runs_only_if_the_user_says_so(needy_driver, tmp_path):
    needy_driver.write_text(str(tmp_path / "model.onnx"))
    command = ["run", str(tmp_path / "model.onnx"), "--provider", "WebGPU"]
    refused = CliRunner().invoke(cli, command)
    assert refused.exit_code == 2 and "Permission denied" in refused.output
    assert "--unconfined" in refused.output
    run = json.loads(CliRunner().invoke(cli, [*command, "--unconfined", "--json"]).stdout)
    assert (run["outcome"], run["confined"]) == ("ran", False) and "--unconfined" in run["why_not_confined"]


@pytest.mark.long
def test_such_a_driver_verifies_a_fix_only_if_the_user_says_so(needy_driver, tmp_path):
    needy_driver.write_text(str(tmp_path / "model.onnx"))
    command = [
        "fix",
        str(tmp_path / "model.onnx"),
        "-o",
        str(tmp_path / "out.onnx"),
        "--target",
        "ort-webgpu",
    ]
    predicted = json.loads(CliRunner().invoke(cli, [*command, "--json"]).stdout)
    assert predicted["verified_on_target"] is False and "--unconfined" in str(predicted["notes"])
    verified = CliRunner().invoke(cli, [*command, "--unconfined", "--json"])
    assert verified.exit_code == 0 and json.loads(verified.stdout)["verified_on_target"], verified.output


def test_a_restart_that_fails_is_the_machines_fault_and_lifts_nothing(needy_driver, tmp_path):
    with RuntimeProcess(provider="WebGPU") as process:
        process.identify()
        process.stop()  # As after a model has crashed it.
        needy_driver.write_text(str(tmp_path / "model.onnx"))
        with pytest.raises(MachineError, match="Permission denied"):
            process.load(tmp_path / "model.onnx", LoadOptions())
        assert process.is_confined and process.interruptions.machine_faults


def test_only_a_feature_that_the_kernel_lacks_is_done_without():
    ctypes.set_errno(errno.ENOSYS)
    assert not confinement._is_available(-1)
    for passing in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):
        ctypes.set_errno(passing)
        with pytest.raises(OSError, match="could not be confined"):
            confinement._is_available(-1)


@pytest.mark.parametrize("option", ["libDriver.so", "absent"])
def test_a_path_in_an_option_does_not_open_the_folder_around_it(option, tmp_path):
    names = ["libDriver.so", "libPart.so.1", "onnxray.db"]
    for name in names:
        (tmp_path / name).touch()
    code = f"""
import contextlib, pathlib
from onnxray.running.session.confinement import confine
folder = pathlib.Path({str(tmp_path)!r})
assert not confine(folder / "models", folder / "scratch", has_device=True, named=[str(folder / {option!r})])
for name in {names}:
    with contextlib.suppress(PermissionError), open(folder / name):
        print(name)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ([] if option == "absent" else names[:2])
