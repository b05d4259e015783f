"""What a release stored opens whole, and gives the answers that the release gave."""

import hashlib
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from standardwebhooks import Webhook

from tests.service.conftest import WAYS
from tests.service.receiver import Receiver
from tests.service.releases import answers
from tests.service.releases.snapshot import (
    RELEASES,
    TOKEN_SECRETS,
    WEBHOOK_SECRET,
    recorded_answers,
    restore,
    service,
)
from tests.service.samples import dense
from tests.support.servers import ROOT, Redis
from tests.support.stack import Client, ok


@pytest.fixture(scope="module", params=sorted(RELEASES.glob("*-schema-*")), ids=lambda path: path.name)
def dump(request):
    return request.param


@pytest.fixture(scope="module", params=WAYS)
def upgraded(request, dump, tmp_path_factory):
    """Today's service on the release's data. Its `answers` were given before any test changed anything."""
    with ExitStack() as cleanup:
        receiver = cleanup.enter_context(Receiver())
        settings = {"webhook_hosts": receiver.host}
        if request.param == "postgresql":
            settings["database_url"] = request.getfixturevalue("postgres").new_database()
            settings["broker_url"] = cleanup.enter_context(Redis()).url
        stack = service(tmp_path_factory.mktemp("upgraded"), **settings)
        restore(dump, stack.data_dir)
        if request.param == "postgresql":
            move_to_postgresql(stack.data_dir / "onnxray.sqlite", settings["database_url"])
        cleanup.enter_context(stack)
        answers.settle(stack)
        stack.answers = answers.ask(stack.url, TOKEN_SECRETS, recorded_answers(dump))
        stack.receiver = receiver
        yield stack


def move_to_postgresql(file, url):
    """Builds the file's schema with the released migrations, and moves its rows and its next ids there."""
    source = sa.create_engine(f"sqlite:///{file}", poolclass=sa.NullPool)
    target = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    with source.connect() as sqlite, target.begin() as postgresql:
        options = Config(attributes={"connection": postgresql})
        options.set_main_option("script_location", str(ROOT / "migrations"))
        command.upgrade(options, sqlite.scalar(sa.text("SELECT version_num FROM alembic_version")))
        schema = sa.MetaData()
        schema.reflect(postgresql, only=lambda name, _: name != "alembic_version")
        for table in schema.sorted_tables:
            for row in sqlite.execute(table.select()).mappings():
                postgresql.execute(table.insert(), {name: _in_utc(value) for name, value in row.items()})
        set_last_id = sa.text("SELECT setval(pg_get_serial_sequence(:name, 'id'), :seq)")
        for row in sqlite.execute(sa.text("SELECT * FROM sqlite_sequence WHERE seq > 0")).mappings():
            postgresql.execute(set_last_id, dict(row))
    file.unlink()


def _in_utc(value):
    return value.replace(tzinfo=UTC) if isinstance(value, datetime) else value


def test_every_route_that_the_release_described_has_a_recorded_answer(dump):
    for route, group in recorded_answers(dump).items():
        statuses = {answer["status"] for answer in group.values()}
        assert 200 in statuses and max(statuses) < 500, route


def test_every_answer_keeps_its_fields_and_values(upgraded, dump):
    changed = answers.unexplained(answers.differences(recorded_answers(dump), upgraded.answers))
    assert not changed, f"{len(changed)} differences:\n" + "\n".join(each[:600] for each in changed[:60])


@pytest.mark.parametrize(
    ("new", "count"),
    [
        ({"macs": 1, "notes": ["a"], "added": 1}, 0),
        ({"macs": True, "notes": ["a"]}, 1),
        ({"macs": 2, "notes": ["b"]}, 2),
        ({"notes": ["a", "b"]}, 2),
    ],
)
def test_only_a_new_field_is_no_difference(new, count):
    old = {"macs": 1, "notes": ["a"]}
    assert len(answers.differences({"route": {"path": old}}, {"route": {"path": new}})) == count


def test_every_file_downloads_whole(upgraded):
    for path, listing in upgraded.answers["/models/{model}/versions/{ref}/files"].items():
        for file in listing["body"]["items"]:
            content = upgraded.request("GET", f"{path}/{file['path']}").content
            assert hashlib.sha256(content).hexdigest() == file["sha256"], path


def test_the_pages_open(upgraded):
    for route in (
        "/models",
        "/models/{model}",
        "/models/{model}/versions/{ref}",
        "/bundles/{bundle}/versions/{ref}",
    ):
        for path in upgraded.answers[route]:
            page = "/" if route == "/models" else path
            assert upgraded.request("GET", upgraded.url + page).status_code == 200, page


def test_a_target_that_is_newer_than_a_report_judges_it(upgraded):
    version = "/models/shop/versions/1"
    assert "opencv-4" not in {entry["target"] for entry in upgraded.items(f"{version}/compatibility")}
    assert ok(upgraded.request("GET", f"{version}/compatibility/opencv-4"), 200)["verdict"] == "runs"
    verdict = ok(upgraded.request("POST", f"{version}/check", data="targets: [opencv-4]"), 200)
    assert "Runs on opencv-4." in [result["message"] for result in verdict["results"]]


def test_a_token_keeps_its_scope_and_its_models(upgraded):
    reader = Client(upgraded.url, TOKEN_SECRETS["reader"])
    assert [model["name"] for model in reader.items("/models")] == ["shop"]
    assert reader.send("shop", dense()).status_code == 403


def test_a_webhook_keeps_its_secret(upgraded):
    webhook = {"url": f"http://{upgraded.receiver.host}/deploy", "events": ["alias.moved"]}
    ok(upgraded.request("PUT", "/webhooks/deploy", json=webhook), 200)
    (failed,) = upgraded.items("/webhooks/deploy/deliveries", status="failed")
    ok(upgraded.request("POST", f"/webhooks/deploy/deliveries/{failed['id']}/resend"), 200, 202)
    (request,) = upgraded.receiver.wait_for("deploy")
    event = Webhook(WEBHOOK_SECRET).verify(request.body, request.headers)
    assert event["data"] == failed["data"] | {"links": None}


def test_the_history_goes_on(upgraded):
    """Version 3 is main's last good one: 4 failed, and 5 never got its verdict."""
    version = upgraded.upload("shop", dense(8), commit="f" * 8, branch="main", run="false")
    assert (version["version"], version["summary"]["macs"]) == ("6", 2 * 8 * 8)
    verdict = ok(upgraded.request("POST", "/models/shop/versions/6/verdict"), 200)
    assert (verdict["passed"], verdict["baseline"]) == (True, "3")
