"""The real service, as processes of its own, and a small client for it."""

import json
import os
import re
import subprocess
import sys
import uuid
from functools import cached_property
from pathlib import Path

import requests

from onnxray.registry import Registry, access
from onnxray.settings import Settings
from tests.support.servers import eventually, free_ports, kill_tree

ONNXRAY = (sys.executable, "-m", "onnxray.cli")


class Client:
    """A path is under /api/v1 unless it is a whole URL. Keyword arguments are the query."""

    def __init__(self, url, token=None):
        self.url = url
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def request(self, method, path, **options):
        """Takes the options of `requests`, and gives its response."""
        url = path if "://" in path else f"{self.url}/api/v1{path}"
        options["headers"] = self.headers | options.get("headers", {})
        return requests.request(method, url, **{"timeout": 180, **options})

    def get(self, path, **params):
        """The JSON of an answer that must be 200."""
        return ok(self.request("GET", path, params=params), 200)

    def items(self, path, **params):
        """Of every page."""
        page = self.get(path, **params)
        return page["items"] + (self.items(page["next"]) if page["next"] else [])

    def send(self, model, content, data=None, **params):
        """POST bytes or a file, with `data` (name to bytes) as a form. Gives the response."""
        content = content.read_bytes() if isinstance(content, Path) else content
        parts = [("model", ("model.onnx", content)), *(("data", part) for part in (data or {}).items())]
        body = {"files": parts} if data else {"data": content}
        return self.request("POST", f"/models/{model}/versions", params=params, **body)

    def upload(self, model, content, data=None, **params):
        """The version, once its analysis has ended."""
        return ok(self.send(model, content, data, **{"wait": 170, **params}), 200, 201)


class Stack(Client):
    """`with Stack(folder, max_files=3) as stack:` runs `onnxray serve` with ONNXRAY_MAX_FILES=3.

    Outside a `with`, `start` runs single roles. With `auth="tokens"`, the stack's own calls are an admin's.
    """

    def __init__(self, folder, *, command=ONNXRAY, environment=None, **settings):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.port,) = free_ports(1)
        super().__init__(f"http://127.0.0.1:{self.port}")
        self.command = command
        self.data_dir = self.folder / "data"
        settings = {
            "data_dir": self.data_dir,
            "workers": 1,
            "run": "off",
            "web_processes": 1,
            "sweep_seconds": 0.7,  # Sweeping this often costs CPU time, so a stack that lives long sets more.
            **settings,
        }
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("ONNXRAY_", "AWS_"))
        }
        own = {f"ONNXRAY_{name.upper()}": str(value) for name, value in settings.items() if value is not None}
        self.environment = inherited | {"AWS_EC2_METADATA_DISABLED": "true"} | own | (environment or {})
        self.processes = []

    def __enter__(self):
        try:
            self.serve()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def serve(self):
        self.supervisor = self.start("serve", "--port", str(self.port))
        self.wait_until_up(self.supervisor)
        if self.environment.get("ONNXRAY_AUTH") == "tokens" and not self.headers:
            self.headers = self.client("admin").headers

    def start(self, *arguments, **environment):
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(
                [*self.command, *arguments],
                cwd=self.folder,
                env=self.environment | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.processes.append(process)
        return process

    def run(self, *arguments, **environment):
        """A command that ends by itself, with the stack's settings."""
        options = {"cwd": self.folder, "env": self.environment | environment, "timeout": 120}
        return subprocess.run([*self.command, *arguments], capture_output=True, text=True, **options)

    def wait_until_up(self, process):
        def up():
            return process.poll() is not None or requests.get(f"{self.url}/healthz", timeout=2).ok

        eventually(up, ignoring=requests.RequestException)
        assert process.poll() is None, self.log()

    def close(self):
        for process in self.processes:
            kill_tree(process)
        if "registry" in self.__dict__:
            self.registry.database.engine.dispose()

    @cached_property
    def registry(self):
        return Registry(Settings.from_environment(self.environment))

    def token(self, scope="admin", models=None):
        return access.create_token(self.registry, unique("token"), scope, models)

    def client(self, scope, models=None):
        return Client(self.url, self.token(scope, models))

    def log(self):
        return (self.folder / "log").read_text()

    def events(self, message):
        """The log's JSON lines with this message."""
        lines = [json.loads(line) for line in re.findall(r"^(\{.*\})\n", self.log(), re.MULTILINE)]
        return [line for line in lines if line["message"] == message]

    def stored_digests(self):
        """Of the files in the default storage."""
        return {path.name for path in self.data_dir.glob("files/??/*")}


def ok(response, *statuses):
    assert response.status_code in statuses, f"{response.status_code}: {response.text[:2000]}"
    return response.json() if response.content else None


def refused(response, status, code):
    """The problem's detail."""
    problem = ok(response, status)
    assert response.headers["Content-Type"] == "application/problem+json"
    assert (problem["status"], problem["code"]) == (status, code), problem
    return problem["detail"]


def unique(prefix="model"):
    return f"{prefix}-{uuid.uuid4().hex[:10]}"
