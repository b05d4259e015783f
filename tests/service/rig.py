"""A stack whose analyses a test can hold or break, and whose parts it can find."""

import socket
from contextlib import contextmanager
from pathlib import Path

import psutil
import requests
import sqlalchemy as sa
from prometheus_client.parser import text_string_to_metric_families

from onnxray.db import tables
from tests.service.samples import dense
from tests.support.servers import alive, eventually
from tests.support.stack import Stack, ok, unique


class Rig(Stack):
    def __init__(self, folder, environment=None, **settings):
        faults = {"PYTHONPATH": str(Path(__file__).parent / "faults"), "FAULTS_FOLDER": str(folder)}
        super().__init__(folder, environment=faults | (environment or {}), **settings)
        self.accepted = []

    def submit(self, note=None, **params):
        """Upload without waiting. Gives the version's path."""
        model = unique()
        path = f"/models/{model}/versions/{ok(self.send(model, dense(note=note), **params), 201, 202)['version']}"
        self.accepted.append(path)
        return path

    @contextmanager
    def holding(self):
        """Inside, the analysis of a model noted "fault:hold" does not get past its start."""
        for path in [*self.folder.glob("held-*"), self.folder / "release"]:
            path.unlink(missing_ok=True)
        try:
            yield
        finally:
            (self.folder / "release").touch()

    def held_child(self):
        """An analysis process that is being held, once there is one."""

        def find():
            ids = {int(path.name.removeprefix("held-")) for path in self.folder.glob("held-*")}
            return next((process for process in self._family() if process.pid in ids), None)

        return eventually(find)

    def parts(self, role):
        """The processes of a role under `serve`, each parent before its children."""
        return [process for process in self._family() if process.cmdline()[4:5] == [role]]

    def ended(self, path):
        def outcome():
            version = self.get(path, wait=5)
            return version["status"] in ("succeeded", "failed") and version

        return eventually(outcome, ignoring=(AssertionError, requests.RequestException))

    def assert_one_result_each(self):
        """Of every upload so far that was accepted. The counter moves in the transaction that stores a result."""
        for path in self.accepted:
            version = self.ended(path)
            assert self.get(path.rpartition("/")[0])["total"] == 1
            if version["status"] == "succeeded":
                assert self.get(f"{path}/nodes")["total"] == 2
        assert self.count(tables.jobs) == 0
        assert self.count(tables.versions) == self.metric("onnxray_jobs_total") == len(self.accepted)

    def count(self, table, *conditions):
        with self.registry.database.read() as connection:
            return connection.scalar(sa.select(sa.func.count()).select_from(table).where(*conditions))

    def metric(self, name, **labels):
        """The sum of its samples that have these labels."""
        families = text_string_to_metric_families(self.request("GET", f"{self.url}/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def scratch_folders(self):
        return list(self.data_dir.glob("files/scratch/work-*"))

    def _family(self):
        roots = [psutil.Process(process.pid) for process in self.processes if process.poll() is None]
        return [child for root in roots for child in root.children(recursive=True) if alive(child)]


def begin_upload(stack, model, first_bytes, framing):
    """A connection on which a request has been sent as far as these bytes of its body."""
    connection = socket.create_connection(("127.0.0.1", stack.port), timeout=60)
    headers = [f"Host: 127.0.0.1:{stack.port}", framing, *(": ".join(pair) for pair in stack.headers.items())]
    head = "\r\n".join(
        [f"POST /api/v1/models/{model}/versions HTTP/1.1", *headers, "Connection: close", "", ""]
    )
    connection.sendall(head.encode() + first_bytes)
    return connection


def read_answer(connection):
    with connection, connection.makefile("rb") as stream:
        return stream.read().decode()
