"""Webhooks through the real service. Signatures are checked by the reference library of Standard Webhooks."""

from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from standardwebhooks import Webhook, WebhookVerificationError

from onnxray.db import tables
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.webhooks import events
from tests.service.conftest import WAYS, running
from tests.service.receiver import Receiver, answer, trickle
from tests.service.samples import dense
from tests.service.test_bundles import release
from tests.support.servers import eventually
from tests.support.stack import ok, refused, unique

PUBLIC_URL = "https://models.localhost"
LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture(scope="module")
def bystander():
    """A listener that the setting does not allow."""
    with Receiver() as server:
        yield server


@pytest.fixture(scope="module", params=WAYS)
def rig(request, tmp_path_factory, receiver, bystander):
    folder = tmp_path_factory.mktemp("webhooks")
    (folder / "netrc").write_text("default login someone password hush\n")
    environment = {"http_proxy": f"http://{bystander.host}", "no_proxy": "", "NETRC": str(folder / "netrc")}
    settings = {"webhook_hosts": receiver.host, "webhook_seconds": 2, "public_url": PUBLIC_URL + "/"}
    with running(
        request, folder, environment=environment, auth="tokens", run="on", log_level="debug", **settings
    ) as rig:
        yield rig
        assert "whsec_" not in rig.log() and "hush" not in rig.log()
        assert '"level": "error"' not in rig.log()
        assert bystander.connections == 0


class Hook:
    """A webhook for the aliases of one model."""

    def __init__(self, rig, receiver, model):
        self.rig, self.model, self.name = rig, model, unique("hook")
        self.path = f"/webhooks/{self.name}"
        self.url = f"http://{receiver.host}/{self.name}?key=hush"
        self.answers = receiver.answers[self.name]
        self.secret = ok(self.put(), 201)["secret"]

    def put(self, **fields):
        body = {"url": self.url, "events": ["alias.moved"], "models": [self.model], **fields}
        return self.rig.request("PUT", self.path, json=body)

    def move(self, alias=None, version="1"):
        path = f"/models/{self.model}/aliases/{alias or unique('alias')}"
        ok(self.rig.request("PUT", path, json={"version": version}), 200)

    def log(self, **params):
        return self.rig.get(f"{self.path}/deliveries", **params)["items"]

    def after(self, attempts):
        """The oldest delivery, once it has had this many attempts."""
        eventually(lambda: len(self.log()[-1]["attempts"]) >= attempts, 30)
        return self.log()[-1]

    def resend(self, delivery):
        return ok(self.rig.request("POST", f"{self.path}/deliveries/{delivery['id']}/resend"), 202)


@pytest.fixture
def hook(rig, receiver, name):
    rig.upload(name, dense(), run="false", commit="abc1234", branch="main")
    hook = Hook(rig, receiver, name)
    yield hook
    rig.request("DELETE", hook.path)


def change(rig, table, where, **values):
    with rig.registry.database.write() as connection:
        assert connection.execute(sa.update(table).where(where).values(values)).rowcount


def change_job(rig, delivery, **values):
    change(rig, tables.jobs, tables.jobs.c.key == delivery["id"], **values)


def wait_before_next(delivery):
    last = delivery["attempts"][-1]
    between = datetime.fromisoformat(delivery["next_attempt_at"]) - datetime.fromisoformat(last["at"])
    return between.total_seconds() - last["seconds"]


def test_the_secret_is_shown_once_and_kept_until_it_is_rotated(rig, receiver, hook):
    changed = ok(hook.put(), 200)
    assert changed["secret"] is None and changed == rig.get(hook.path)
    assert changed in rig.get("/webhooks")["items"]

    def accepted(*secrets):
        count = len(receiver.received[hook.name])
        hook.move()
        sent = receiver.wait_for(hook.name, count + 1)[-1]
        for secret in secrets:
            try:
                yield bool(Webhook(secret).verify(sent.body, sent.headers))
            except WebhookVerificationError:
                yield False

    assert list(accepted(hook.secret)) == [True]
    second = ok(rig.request("POST", f"{hook.path}/secret"), 200)["secret"]
    assert list(accepted(hook.secret, second)) == [True, True]
    third = ok(rig.request("POST", f"{hook.path}/secret?overlap_hours=0"), 200)["secret"]
    assert list(accepted(hook.secret, second, third)) == [False, False, True]


def test_only_an_admin_of_all_models_may_use_webhooks(rig, hook):
    calls = [("GET", "/webhooks"), *((method, hook.path) for method in ("GET", "PUT", "DELETE"))]
    calls += [("POST", f"{hook.path}/secret"), ("GET", f"{hook.path}/deliveries")]
    calls += [("POST", f"{hook.path}/deliveries/msg_0/resend")]
    writer, limited = rig.client("write"), rig.client("admin", hook.model)
    for method, path in calls:
        body = {"url": hook.url} if method == "PUT" else None
        refused(writer.request(method, path, json=body), 403, "insufficient_scope")
        refused(limited.request(method, path, json=body), 403, "model_not_allowed")


def test_bad_input_is_named_and_changes_nothing(rig, hook, bystander):
    before = rig.get(hook.path)
    detail = refused(hook.put(url=f"http://{bystander.host}/"), 422, "webhook_host_not_allowed")
    assert "ONNXRAY_WEBHOOK_HOSTS" in detail and bystander.host in detail
    refused(hook.put(url=hook.url.replace("//", f"//{bystander.host}\\@")), 422, "invalid_url")
    assert "mean version.analysed" in refused(hook.put(events=["version.analyzed"]), 422, "invalid_parameter")
    for fields in ({"events": []}, {"models": []}, {"models": ["a b"]}, {"models": "a"}, {"url": None}):
        assert next(iter(fields)) in refused(hook.put(**fields), 422, "invalid_parameter")
    assert rig.get(hook.path) == before
    refused(rig.request("POST", f"{hook.path}/deliveries/msg_0/resend"), 404, "delivery_not_found")


def test_each_event_arrives_signed_with_its_facts(rig, receiver, hook):
    model = f"{hook.model}.next"
    ok(hook.put(events=None, models=[f"{hook.model}.*"]), 200)
    hook.move()  # Of a model that the pattern leaves out.
    hook.model = model
    path = f"/models/{model}/versions/1"
    rig.upload(model, dense(), commit="abc1234", branch="main")
    run = rig.get(f"{path}/runs/latest", wait=60)
    policy = {"limits": {"parameter_count": {"max": 1}}}
    ok(rig.request("POST", f"{path}/check?record=true", json=policy), 200)
    ok(rig.request("POST", f"{path}/check", json=policy), 200)  # Records nothing.
    ok(rig.request("POST", f"{path}/acceptances", json={"reason": "Agreed."}), 200, 201)
    hook.move("production")
    hook.move("production")  # Moves nothing.

    links = {"version": f"{PUBLIC_URL}/api/v1{path}", "dashboard": PUBLIC_URL + path}
    common = {"model": model, "version": "1", "commit": "abc1234", "branch": "main", "pull_request": None}
    verdict = {"baseline": None, "links": links | {"verdict": f"{links['version']}/verdict"}}
    run_links = links | {"run": f"{links['version']}/runs/{run['id']}"}
    expected = [
        ("version.analysed", {"outcome": "succeeded", "error_code": None, "links": links}),
        ("run.ended", {"outcome": "ran", "run": run["id"], "runner": run["runner"], "links": run_links}),
        (
            "verdict.recorded",
            {"outcome": "failed", "failed_rules": ["limits.parameter_count.max"], **verdict},
        ),
        ("verdict.recorded", {"outcome": "passed", "failed_rules": [], **verdict}),
        ("alias.moved", {"outcome": None, "alias": "production", "previous_version": None, "links": links}),
    ]
    sent = {each.headers["webhook-id"]: each for each in receiver.wait_for(hook.name, 5)}
    for delivery, (kind, data) in zip(reversed(hook.log()), expected, strict=True):
        request = sent[delivery["id"]]
        event = Webhook(hook.secret).verify(request.body, request.headers)
        assert event == {"type": kind, "timestamp": delivery["created_at"], "data": common | data}
        assert request.target == f"/{hook.name}?key=hush"
        assert (
            request.headers["content-type"] == "application/json" and "authorization" not in request.headers
        )

    rig.upload(model, dense(), run="false")
    hook.move("production", "2")
    assert hook.log()[0]["data"]["previous_version"] == "1"
    rig.upload(model, dense(width=4096)[:-5000], run="false")
    assert hook.log()[0]["data"].items() >= {"outcome": "failed", "error_code": "truncated"}.items()


def test_an_event_is_undone_with_its_transaction(rig, hook):
    newest = sa.select(tables.versions).order_by(tables.versions.c.id.desc())
    with pytest.raises(InterruptedError), rig.registry.write() as connection:
        events.alias_moved(connection, MODELS, connection.execute(newest).first().id, "staging", None)
        assert connection.scalar(sa.select(sa.func.count()).where(tables.jobs.c.kind == "delivery")) == 1
        raise InterruptedError
    assert hook.log() == []


def test_retries_grow_keep_the_id_and_outlive_the_model(rig, receiver, bystander, hook):
    redirect = answer(307, f"Location: http://{bystander.host}/")
    hook.answers += [answer(500, "Retry-After: 1000"), redirect, answer(404)]
    hook.move()
    delivery = hook.after(1)
    ok(rig.request("DELETE", f"/models/{hook.model}"), 204)
    for attempts, least in enumerate([1000, 60, 300], 1):
        assert least - 0.01 <= wait_before_next(hook.after(attempts)) < least * 1.1 + 5
        change_job(rig, delivery, available_at=LONG_AGO)
    delivery = hook.after(4)
    assert [attempt["status"] for attempt in delivery["attempts"]] == [500, 307, 404, 204]
    assert (delivery["status"], delivery["next_attempt_at"]) == ("delivered", None)
    sent = receiver.received[hook.name]
    assert {(each.headers["webhook-id"], each.body) for each in sent} == {(delivery["id"], sent[0].body)}
    assert Webhook(hook.secret).verify(sent[-1].body, sent[-1].headers)["data"]["model"] == hook.model


def test_a_delivery_that_has_failed_can_be_sent_again(rig, hook):
    hook.answers += [
        answer(410),
        answer(500, "Retry-After: 1000"),
        answer(500, "Retry-After: 1000"),
        answer(500),
    ]
    hook.move()
    delivery = hook.after(1)
    assert hook.log(status="failed") == [delivery] and hook.log(status="pending") == []
    for attempts in (2, 3):  # The second time, it is waiting for a retry.
        assert hook.resend(delivery)["status"] == "pending"
        assert hook.after(attempts)["status"] == "pending"
    change(rig, tables.deliveries, tables.deliveries.c.message_id == delivery["id"], failures=9)
    change_job(rig, delivery, available_at=LONG_AGO)
    assert hook.after(4)["status"] == "failed"
    hook.resend(delivery)
    assert hook.after(5)["status"] == "delivered"


def test_the_host_is_checked_again_at_delivery(rig, bystander, hook):
    """As if the setting had allowed the host when the webhook was made."""
    change(
        rig, tables.webhooks, tables.webhooks.c.name == hook.name, url=f"http://{bystander.host}/?key=hush"
    )
    hook.move()
    assert "ONNXRAY_WEBHOOK_HOSTS" in hook.after(1)["attempts"][0]["error"]
    assert bystander.connections == 0


def test_a_trickling_receiver_holds_up_others_for_one_attempt(rig, receiver, hook):
    queues = {worker.cmdline()[-1] for worker in rig.parts("worker")}
    assert queues == {"analyses,reports", "deliveries", "runs", "fixes"}
    hook.answers += [trickle] * 5
    for _ in range(3):
        hook.move()
    healthy = Hook(rig, receiver, hook.model)
    hook.move()
    hook.move()
    receiver.wait_for(healthy.name, 2)
    (attempt,) = hook.after(1)["attempts"]
    assert attempt["status"] is None and "No answer came within 2 s" in attempt["error"]
    hook.move()
    receiver.wait_for(healthy.name, 3)
    assert len(receiver.received[hook.name]) == 1

    ok(rig.request("DELETE", hook.path), 204)
    refused(rig.request("GET", f"{hook.path}/deliveries"), 404, "webhook_not_found")
    eventually(lambda: rig.count(tables.jobs) == 0, 5)
    assert len(receiver.received[hook.name]) == 1
    ok(rig.request("DELETE", healthy.path), 204)


def test_the_log_and_the_backlog_are_bounded(rig, hook):
    hook.answers.append(answer(500, "Retry-After: 1000"))
    hook.move()
    waiting = hook.after(1)
    with rig.registry.database.write() as connection:
        own = sa.select(tables.deliveries).where(tables.deliveries.c.message_id == waiting["id"])
        ended = connection.execute(own).one()._asdict() | {"status": "delivered"}
        del ended["id"]
        copies = [ended | {"message_id": f"{hook.name}-{number}"} for number in range(1003)]
        connection.execute(sa.insert(tables.deliveries), copies)
    eventually(lambda: rig.get(f"{hook.path}/deliveries", limit=1)["total"] == 1001, 30)
    assert [delivery["id"] for delivery in hook.log(offset=999)] == [f"{hook.name}-3", waiting["id"]]

    ok(rig.request("DELETE", hook.path), 204)
    ok(hook.put(), 201)
    hook.answers.append(answer(500, "Retry-After: 1000"))
    hook.move()
    change_job(rig, hook.after(1), created_at=datetime.now(UTC) - timedelta(days=8))
    given_up = hook.after(2)
    assert given_up["status"] == "failed" and "7 days" in given_up["attempts"][1]["error"]


def test_a_worker_that_is_killed_in_the_middle_is_replaced_and_retries(rig, receiver, hook):
    worker = next(part for part in rig.parts("worker") if part.cmdline()[-1] == "deliveries")
    hook.answers.append(lambda _: worker.kill())
    hook.move()
    receiver.wait_for(hook.name)
    eventually(lambda: not worker.is_running(), 30)
    (delivery,) = hook.log()
    change_job(rig, delivery, lease_until=LONG_AGO)
    assert hook.after(1)["status"] == "delivered"
    assert [each.headers["webhook-id"] for each in receiver.received[hook.name]] == [delivery["id"]] * 2


def test_a_release_of_a_bundle_has_events_of_its_own(rig, receiver, name):
    hook, path = Hook(rig, receiver, name), f"/bundles/{name}"
    ok(hook.put(events=["alias.moved", "verdict.recorded"]), 200)
    release(rig, name, {"a.onnx": dense()}, run="false")
    ok(rig.request("POST", f"{path}/versions/1/check?record=true", data="total: {file_bytes: 1}"), 200)
    for _ in range(2):
        ok(rig.request("PUT", f"{path}/aliases/production", json={"version": "1"}), 200)
    moved, recorded = (delivery["data"] for delivery in hook.log())
    assert (moved["bundle"], moved["alias"], moved["previous_version"]) == (name, "production", None)
    assert (recorded["outcome"], recorded["failed_rules"]) == ("failed", ["total.file_bytes.max"])
    assert hook.after(1)["status"] == "delivered"
