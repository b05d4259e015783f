"""Real PostgreSQL, Redis and S3 servers that a test starts, and so may stop, freeze or flush."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import boto3
import psutil
import psycopg
import pytest
import redis
from botocore.config import Config

ROOT = Path(__file__).parents[2]


def program(name):
    """Its path. Skips the test if it is not installed."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [*map(str, debian), os.environ["PATH"], str(ROOT / ".tools" / "bin")]
    return shutil.which(name, path=os.pathsep.join(folders)) or pytest.skip(
        f"{name} is not installed; .ci/services installs it"
    )


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def eventually(attempt, seconds=90, ignoring=()):
    """The first true result of `attempt`."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if outcome := attempt():
                return outcome
        except ignoring as error:
            outcome = error
        assert time.monotonic() < deadline, f"Still {outcome!r} after {seconds} s"
        time.sleep(0.05)


def kill_tree(process):
    """`kill -9` a process that the test started, and all that it has started in turn."""
    if process.poll() is None:
        process.send_signal(signal.SIGSTOP)  # So that it replaces none of them meanwhile.
        family = psutil.Process(process.pid).children(recursive=True)
        for member in [*family, process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        eventually(lambda: not any(map(alive, family)))


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class _Server:
    """A context manager that starts the server in a temporary folder. `stop` and `start` keep its data."""

    process = None
    run_as = {}

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="onnxray-test-"))
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.process:
            self.stop()
        shutil.rmtree(self.folder)

    def prepare(self):
        (self.port,) = free_ports(1)

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command(), cwd=self.folder, stdout=log, stderr=log, **self.run_as
            )
        eventually(lambda: self.process.poll() is not None or self.answers(), ignoring=Exception)
        assert self.process.poll() is None, (self.folder / "log").read_text()

    def stop(self):
        kill_tree(self.process)

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class Postgres(_Server):
    # It refuses to run as root.
    run_as = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}

    def prepare(self):
        super().prepare()
        if self.run_as:
            os.chown(self.folder, self.run_as["user"], self.run_as["group"])
        options = ["--username=onnxray", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        initdb = [program("initdb"), *options, "data"]
        subprocess.run(initdb, cwd=self.folder, check=True, capture_output=True, **self.run_as)

    def command(self):
        return [program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]

    def stop(self):
        """As in a crash, but without leaking its shared memory."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def answers(self):
        with psycopg.connect(self._url("postgres"), connect_timeout=2):
            return True

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, database):
        return f"postgresql://onnxray@127.0.0.1:{self.port}/{database}"


class Redis(_Server):
    """It keeps nothing on disk, so stopping it loses every message."""

    def command(self):
        return [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def client(self):
        return redis.Redis.from_url(self.url, socket_timeout=5)

    def answers(self):
        with self.client() as client:
            return client.ping()


class S3(_Server):
    """SeaweedFS."""

    KEY, SECRET = "test-key", "test-secret"

    def prepare(self):
        self.port, *self._other_ports = free_ports(8)
        identity = f'{{"accessKey": "{self.KEY}", "secretKey": "{self.SECRET}"}}'
        config = f'{{"identities": [{{"name": "test", "credentials": [{identity}], "actions": ["Admin"]}}]}}'
        (self.folder / "s3.json").write_text(config)

    def command(self):
        names = [
            "s3.port.grpc",
            *(f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")),
        ]
        return [
            program("weed"),
            "server",
            f"-dir={self.folder}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=256",
            "-volume.max=200",
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
            f"-s3.port={self.port}",
            *(f"-{name}={port}" for name, port in zip(names, self._other_ports, strict=True)),
        ]

    @property
    def environment(self):
        """With these, boto3 talks to this server and looks nowhere else for credentials."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": self.KEY,
            "AWS_SECRET_ACCESS_KEY": self.SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def client(self):
        return boto3.Session(self.KEY, self.SECRET, region_name="us-east-1").client(
            "s3",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            config=Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required"),
        )

    def answers(self):
        client = self.client()
        if not any(bucket["Name"] == "models" for bucket in client.list_buckets()["Buckets"]):
            client.create_bucket(Bucket="models")
        return client.put_object(Bucket="models", Key="ready", Body=b"ready")

    def new_url(self):
        return f"s3://models/{uuid.uuid4().hex}"

    def keys(self, url):
        prefix = url.removeprefix("s3://models/") + "/"
        listed = self.client().list_objects_v2(Bucket="models", Prefix=prefix).get("Contents", [])
        return {entry["Key"].removeprefix(prefix) for entry in listed}
