"""Installed copies of the project, run from outside the checkout."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig

import pytest

from onnxray.broker import QUEUES
from tests.service.samples import dense
from tests.support.servers import ROOT, Redis, program
from tests.support.stack import Client, Stack, ok, refused

DOCKERFILE = (ROOT / "Dockerfile").read_text()


def run(*command, **options):
    ended = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture
def source(tmp_path):
    """What the Dockerfile copies, and nothing else."""
    folder = tmp_path / "source"
    folder.mkdir()
    for line in re.findall(r"^COPY (?!--)(.*) \S+$", DOCKERFILE, re.MULTILINE):
        for name in line.split():
            assert f"!{name}\n" in (ROOT / ".dockerignore").read_text()
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(ROOT / name, folder)
    return folder


def as_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # By way of the sdist.
    return str(next(source.glob("dist/*.whl")))


def as_git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run(program("git"), *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [as_wheel, as_git_url])
def test_an_installed_copy_analyses_runs_and_fixes(tmp_path, source, requirement):
    """It borrows its dependencies from the tests' own environment."""
    home = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", home)
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [home / "bin/python", "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    run(*pip, "--ignore-installed", requirement(source), cwd=tmp_path)
    shutil.rmtree(source)
    assert run(home / "bin/python", "-c", "import onnxray; print(onnxray.__file__)", cwd=tmp_path).startswith(
        str(home)
    )

    (tmp_path / "model.onnx").write_bytes(dense())
    report = json.loads(run(home / "bin/onnxray", "analyze", "model.onnx", "--json", cwd=tmp_path))
    run(home / "bin/onnxray", "fix", "model.onnx", "-o", "fixed.onnx", "--dim", "batch=3", cwd=tmp_path)
    fixed_run = json.loads(run(home / "bin/onnxray", "run", "fixed.onnx", "--json", cwd=tmp_path))
    assert (fixed_run["outcome"], fixed_run["outputs"][0]["shape"]) == ("ran", [3, 4])
    with Stack(tmp_path / "service", command=[home / "bin/onnxray"], run="on") as stack:
        version = stack.upload("a", tmp_path / "model.onnx")
        assert version["summary"] == report["summary"] and report["summary"]["macs"] == 32
        assert stack.get(version["links"]["compatibility"])["total"] > 20
        assert stack.request("GET", version["links"]["dashboard"]).status_code == 200
        assert_runs_and_fixes(stack, "a")
        (tmp_path / "onnxray.pyz").write_bytes(stack.request("GET", f"{stack.url}/onnxray.pyz").content)
        push = [
            sys.executable,
            "-IS",
            "onnxray.pyz",
            "push",
            "fixed.onnx",
            "--model",
            "b",
            "--url",
            stack.url,
        ]
        assert json.loads(run(*push, "--json", cwd=tmp_path))["passed"] is True


def assert_runs_and_fixes(client, model):
    """Of the first version of a model made by `dense`."""
    version = f"/models/{model}/versions/1"
    assert client.get(f"{version}/runs/latest", wait=120)["outcome"] == "ran"
    answer = client.request("POST", f"{version}/fixes", json={"dims": {"batch": 3}}, params={"wait": 120})
    assert ok(answer, 201)["stored_as"] == f"{model}-fixed@1"
    assert client.get(f"/models/{model}-fixed/versions/1", wait=120)["summary"]["macs"] == 3 * 32


def compose(folder, **environment):
    shutil.copy(ROOT / "docker-compose.yml", folder)
    command = [program("docker-compose"), "config", "--format", "json"]
    return subprocess.run(
        command,
        cwd=folder,
        env={"HOME": str(folder), **environment},
        capture_output=True,
        text=True,
        check=False,
    )


def test_compose_has_no_default_secret(tmp_path):
    assert "POSTGRES_PASSWORD" in compose(tmp_path).stderr
    services = json.loads(compose(tmp_path, POSTGRES_PASSWORD="p@ss/word").stdout)["services"]
    assert (
        services["web"]["environment"]["PGPASSWORD"]
        == services["postgres"]["environment"]["POSTGRES_PASSWORD"]
    )
    assert [name for name, service in services.items() if "ports" in service] == ["web"]
    assert re.search(r"^USER [1-9]", DOCKERFILE, re.MULTILINE)


def test_compose_takes_settings_from_the_env_file(tmp_path):
    settings = {
        "ONNXRAY_DATABASE_URL": "postgresql://team:p%40ss@db.example.com/models?sslmode=require",
        "ONNXRAY_BROKER_URL": "rediss://redis.example.com:6380/2",
        "ONNXRAY_STORAGE_URL": "s3://models/team",
    }
    lines = [f"{name}={value}\n" for name, value in settings.items()]
    (tmp_path / ".env").write_text("".join(["POSTGRES_PASSWORD=secret\n", *lines]))
    services = json.loads(compose(tmp_path).stdout)["services"]
    for role in ("migrate", "web", "worker", "run-worker", "delivery-worker", "sweeper"):
        assert settings.items() <= services[role]["environment"].items()


def test_compose_serves_every_queue_and_runs_apart(tmp_path):
    services = json.loads(compose(tmp_path, POSTGRES_PASSWORD="secret").stdout)["services"]
    assert services["run-worker"]["command"] == ["worker", "--queues", "runs"]
    assert set(services["worker"]["command"][-1].split(",")) == set(QUEUES) - {"runs", "deliveries"}
    assert services["delivery-worker"]["command"] == ["worker", "--queues", "deliveries"]
    assert services["web"]["environment"]["ONNXRAY_BROKER_URL"] == "redis://redis:6379/0"


@pytest.mark.long
def test_the_images_install_steps_and_each_roles_command(tmp_path, source, postgres):
    """As plain processes, with the addresses of this test's servers in place of the containers'."""
    home = tmp_path / "opt"
    install = re.search(r"^RUN (python .*)$", DOCKERFILE, re.MULTILINE)[1]
    install = install.replace("python ", f"{shlex.quote(sys.executable)} ", 1).replace(
        "--no-cache-dir", "--no-compile"
    )
    run("sh", "-c", install.replace("/opt/onnxray", shlex.quote(str(home))), cwd=source)
    shutil.rmtree(source)
    services = json.loads(compose(tmp_path, POSTGRES_PASSWORD="secret").stdout)["services"]
    (entrypoint,) = json.loads(re.search(r"^ENTRYPOINT (.*)$", DOCKERFILE, re.MULTILINE)[1])
    with Redis() as redis:
        urls = {"ONNXRAY_DATABASE_URL": postgres.new_database(), "ONNXRAY_BROKER_URL": redis.url}
        assert urls.keys() < services["worker"]["environment"].keys()
        stack = Stack(tmp_path / "service", command=[home / "bin" / entrypoint], environment=urls, run="on")

        def here(arguments):
            return [
                each.replace("8000", str(stack.port)).replace("0.0.0.0", "127.0.0.1") for each in arguments
            ]

        try:
            assert stack.run(*services["migrate"]["command"]).returncode == 0
            names = ("web", "worker", "run-worker", "delivery-worker", "sweeper")
            roles = [stack.start(*here(services[name]["command"])) for name in names]
            stack.wait_until_up(roles[0])
            python, *probe = json.loads(re.search(r"^HEALTHCHECK .* CMD (.*)$", DOCKERFILE, re.MULTILINE)[1])
            run(home / "bin" / python, *here(probe))
            refused(stack.send("a", dense()), 401, "token_required")
            client = Client(stack.url, stack.run("token", "create", "ci", "--scope", "write").stdout.strip())
            assert client.upload("a", dense())["summary"]["macs"] == 32
            assert_runs_and_fixes(client, "a")
            for role in roles:
                role.terminate()
            assert [role.wait(60) for role in roles] == [0] * len(names)
        finally:
            stack.close()
            shutil.rmtree(home)
