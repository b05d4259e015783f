"""Installed copies of the project, with no extras, run from outside the checkout."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from onnxray.broker import QUEUES
from onnxray.cli.main import cli
from tests.service.samples import dense
from tests.support.servers import ROOT, Redis, eventually, program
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


class Installed(Stack):
    """Runs the `onnxray` of the environment at `home`, and keeps the names of the commands that it ran."""

    def __init__(self, home, folder, **settings):
        super().__init__(folder, command=[home / "bin/onnxray"], run="on", **settings)
        self.environment.pop("PYTHONPATH", None)
        self.environment |= {"ONNXRAY_URL": self.url, "XDG_CACHE_HOME": str(self.folder / "cache")}
        self.python = home / "bin/python"
        self.used = set()

    def start(self, *arguments, **environment):
        self.used.add(arguments[0])
        return super().start(*arguments, **environment)

    def output(self, line, exit_code=0):
        self.used.add(line.split()[0])
        ended = self.run(*shlex.split(line))
        assert ended.returncode == exit_code and "Traceback" not in ended.stderr, ended.stdout + ended.stderr
        return ended.stdout


@pytest.mark.long
@pytest.mark.parametrize(
    ("requirement", "resolution"), [(as_wheel, "highest"), (as_git_url, "lowest-direct")]
)
def test_every_command_at_the_newest_and_the_lowest_versions(
    tmp_path, source, postgres, s3, requirement, resolution
):
    home, uv = tmp_path / "venv", [sys.executable, "-m", "uv"]
    run(*uv, "venv", "--python", sys.executable, home)
    # Naming pyproject.toml makes its dependencies the direct ones.
    wanted = [requirement(source), "--requirements", "pyproject.toml", "--resolution", resolution]
    run(*uv, "pip", "install", "--python", home / "bin/python", *wanted, cwd=source)
    shutil.rmtree(source)
    check_lower_bounds(home, resolution)

    with Installed(home, tmp_path / "one-machine") as stack:
        use_local_commands(stack)
        use_client_commands(stack)
    used = stack.used | use_each_role(home, tmp_path, postgres, s3)
    assert used >= set(cli.list_commands(None))
    shutil.rmtree(home)


def check_lower_bounds(home, resolution):
    site = [str(path) for path in home.glob("lib/*/site-packages")]
    bounds, installed = {}, {}
    for text in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        requirement = Requirement(text)
        if requirement.marker and not requirement.marker.evaluate():
            continue
        name, specifiers = requirement.name, requirement.specifier
        (bounds[name],) = (Version(each.version) for each in specifiers if each.operator == ">=")
        (installed[name],) = distributions(name=name, path=site)
    if resolution == "lowest-direct":  # A bound that cannot be installed would never be tried.
        assert {name: Version(each.version) for name, each in installed.items()} == bounds
    # pip keeps an old redis beside a new kombu, which names its needs only in an extra that pins other packages too.
    (needed,) = (each for each in map(Requirement, installed["kombu"].requires) if each.name == "redis")
    assert bounds["redis"] in needed.specifier


def use_local_commands(stack):
    (stack.folder / "model.onnx").write_bytes(dense(4))
    (stack.folder / "wider.onnx").write_bytes(dense(512))
    (stack.folder / "policy.yaml").write_text(
        "limits: {parameter_count: {max: 40}}\nrun: {latency: {max: 10s}}"
    )
    listed = stack.output("--help")
    assert all(f"\n  {name} " in listed for name in cli.list_commands(None))
    assert json.loads(stack.output("analyze model.onnx --json"))["summary"]["macs"] == 8 * 4
    assert not json.loads(stack.output("diff model.onnx wider.onnx --json", 1))["identical"]
    assert json.loads(stack.output("check model.onnx --policy policy.yaml --json"))["passed"]
    stack.output("fix model.onnx -o fixed.onnx --dim batch=3 --float16")
    stack.output("fix wider.onnx -o quantized.onnx --int8")
    fixed_run = json.loads(stack.output("run fixed.onnx --json"))
    assert (fixed_run["outcome"], fixed_run["outputs"][0]["shape"]) == ("ran", [3, 4])
    assert "as mine" in stack.output(f"probe --operator Relu -o mine.json --url {stack.url}")
    assert "/api/v1/models" in stack.output("openapi")


def use_client_commands(stack):
    stack.output("push model.onnx --model a --policy policy.yaml")
    assert "limits.parameter_count" in stack.output("push wider.onnx --model a --policy policy.yaml", 1)
    assert "limits.parameter_count" in stack.output("accept a@2 Wider")
    assert_runs_and_fixes(stack, "a")

    links = stack.get("/models/a/versions/1")["links"]
    assert stack.get(links["compatibility"])["total"] > 20
    libraries = [f"{links['dashboard']}/netron/viewer", f"{stack.url}/libraries/swagger-ui/swagger-ui.css"]
    for url in (links["dashboard"], *libraries, f"{stack.url}/metrics"):
        assert stack.request("GET", url).status_code == 200, url

    runner = stack.start("runner", "--name", "kiosk")
    eventually(lambda: runner.poll() is not None or stack.request("GET", "/runners/kiosk").ok)
    assert runner.poll() is None, stack.log()
    (stack.folder / "kiosk.yaml").write_text("run: {runner: kiosk, latency: {max: 10s}}")
    (stack.folder / "onnxray.pyz").write_bytes(stack.request("GET", f"{stack.url}/onnxray.pyz").content)
    push = ["onnxray.pyz", "push", "fixed.onnx", "--model", "b", "--policy", "kiosk.yaml", "--timeout", "120"]
    run(stack.python, "-IS", *push, cwd=stack.folder, env=stack.environment)
    assert ("kiosk", "ran") in [
        (each["runner"], each["outcome"]) for each in stack.items("/models/b/versions/1/runs")
    ]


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
    for role in ("migrate", "web", "worker", "run-worker", "fix-worker", "delivery-worker", "sweeper"):
        assert settings.items() <= services[role]["environment"].items()


def test_compose_serves_every_queue_and_runs_apart(tmp_path):
    services = json.loads(compose(tmp_path, POSTGRES_PASSWORD="secret").stdout)["services"]
    assert services["run-worker"]["command"] == ["worker", "--queues", "runs"]
    assert set(services["worker"]["command"][-1].split(",")) == set(QUEUES) - {"runs", "fixes", "deliveries"}
    assert services["fix-worker"]["command"] == ["worker", "--queues", "fixes"]
    assert services["delivery-worker"]["command"] == ["worker", "--queues", "deliveries"]
    assert services["web"]["environment"]["ONNXRAY_BROKER_URL"] == "redis://redis:6379/0"


@pytest.mark.long
def test_the_images_install_steps_and_each_roles_command(tmp_path, source, postgres):
    assert 'ENTRYPOINT ["onnxray"]' in DOCKERFILE
    home = tmp_path / "opt"
    install = re.search(r"^RUN (python .*)$", DOCKERFILE, re.MULTILINE)[1]
    install = install.replace("python ", f"{shlex.quote(sys.executable)} ", 1).replace(
        "--no-cache-dir", "--no-compile"
    )
    run("sh", "-c", install.replace("/opt/onnxray", shlex.quote(str(home))), cwd=source)
    shutil.rmtree(source)
    use_each_role(home, tmp_path, postgres)
    shutil.rmtree(home)


def use_each_role(home, folder, postgres, s3=None):
    """Runs Compose's commands as plain processes, on this test's servers. Returns the commands that it used."""
    services = json.loads(compose(folder, POSTGRES_PASSWORD="secret").stdout)["services"]
    with Redis() as redis:
        urls = {"ONNXRAY_DATABASE_URL": postgres.new_database(), "ONNXRAY_BROKER_URL": redis.url}
        assert urls.keys() < services["worker"]["environment"].keys()
        storage = s3.environment | {"ONNXRAY_STORAGE_URL": s3.new_url()} if s3 else {}
        stack = Installed(home, folder / "roles", environment=urls | storage)

        def here(arguments):
            return [
                each.replace("8000", str(stack.port)).replace("0.0.0.0", "127.0.0.1") for each in arguments
            ]

        try:
            stack.output(shlex.join(services["migrate"]["command"]))
            names = ("web", "worker", "run-worker", "fix-worker", "delivery-worker", "sweeper")
            roles = [stack.start(*here(services[name]["command"])) for name in names]
            stack.wait_until_up(roles[0])
            python, *probe = json.loads(re.search(r"^HEALTHCHECK .* CMD (.*)$", DOCKERFILE, re.MULTILINE)[1])
            run(home / "bin" / python, *here(probe))
            refused(stack.send("a", dense()), 401, "token_required")
            client = Client(stack.url, stack.output("token create ci --scope write").strip())
            version = client.upload("a", dense(), wait=60)
            assert version["status"] == "succeeded", stack.log()[-4000:]
            assert version["summary"]["macs"] == 32
            assert_runs_and_fixes(client, "a")
            for role in roles:
                role.terminate()
            assert [role.wait(60) for role in roles] == [0] * len(names)
            assert "Traceback" not in stack.log()
        finally:
            stack.close()
    return stack.used
