"""Which comment the client writes or edits, on both code hosts."""

from types import SimpleNamespace

import pytest

from onnxray.client.build_info import BuildInfo
from onnxray.client.comments import publish
from tests.cli.code_host import ACCOUNTS, CodeHost

BUILD = BuildInfo("abc1234", "topic", "https://ci.example.com/9", "12", "main")


@pytest.fixture
def comment(monkeypatch, capsys):
    """Publishes a text in a job with these variables, and returns the log."""

    def run(variables, text, model="minilm", build=BUILD, notable=True):
        with monkeypatch.context() as job:
            for name, value in variables.items():
                job.setenv(name, value)
            publish(model, f"{text}\n", build, notable=notable)
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("token", ["job", "app", "personal", "project"])
def test_each_model_has_one_comment_and_those_of_others_are_left_alone(code_host, comment, token):
    variables = code_host.gitlab(token) if token == "project" else code_host.github(token)
    comment(variables, "elsewhere", build=BuildInfo(pull_request="11"))
    (ours,) = code_host.bodies(11)
    others = [("reviewer", ours), ("echo[bot]", ours), (ACCOUNTS[token], f"> {ours}"), (None, ours)]
    others += [("reviewer", "Looks good")] * 200
    for author, body in others:
        code_host.add(12, author, body)

    comment(variables, "longer name", model="minilm-int8")
    comment(variables, "first")
    comment(variables, "second")
    *untouched, longer, edited = code_host.bodies(12)
    assert untouched == [body for _, body in others] and code_host.bodies(11) == [ours]
    assert "longer name" in longer and "second" in edited and "first" not in edited
    assert "abc1234" in edited and "https://ci.example.com/9" in edited


def test_an_unchanged_model_only_corrects_an_earlier_comment(code_host, comment):
    comment(code_host.github(), "Passed", notable=False)
    assert code_host.bodies(12) == []
    comment(code_host.github(), "Failed")
    comment(code_host.github(), "Passed", notable=False)
    comment(code_host.github(), "Passed", notable=False)
    (body,) = code_host.bodies(12)
    assert "Passed" in body
    assert [method for method, _ in code_host.requests].count("PATCH") == 1


def test_a_lost_answer_makes_no_second_comment(code_host, comment):
    code_host.loses_an_answer = True
    assert "Notice" not in comment(code_host.github(), "Failed")
    assert len(code_host.bodies(12)) == 1


def test_a_forks_token_is_a_notice_and_the_summary_is_still_filled(code_host, comment, tmp_path):
    summary = tmp_path / "summary.md"
    summary.write_text("An earlier line")
    log = comment(code_host.github("fork") | {"GITHUB_STEP_SUMMARY": str(summary)}, "Failed")
    assert log.startswith("Notice") and "read-only" in log
    assert summary.read_text() == "An earlier line\nFailed\n"


def test_nothing_is_sent_without_an_address_a_token_and_a_number(code_host, comment):
    assert "no code host is named" in comment(code_host.github() | {"GITHUB_API_URL": ""}, "Failed")
    assert "GITHUB_TOKEN" in comment(code_host.github(""), "Failed")
    assert "CI_JOB_TOKEN cannot write" in comment(code_host.gitlab(""), "Failed")
    assert "no code host" in comment(code_host.gitlab() | {"CI_EXTERNAL_PULL_REQUEST_IID": "12"}, "Failed")
    assert "no pull request" in comment(code_host.github(), "Failed", build=BuildInfo())
    assert "not the number" in comment(code_host.github(), "Failed", build=BuildInfo(pull_request="../1"))
    assert code_host.requests == []


def test_the_token_follows_no_redirect(code_host, comment):
    with CodeHost() as other:
        code_host.moved_to = other.url
        assert "307" in comment(code_host.github(), "Failed")
    assert other.requests == []


@pytest.mark.parametrize(
    "request_line",
    [
        ("PATCH", "/api/v3/repos/ml/models/issues/comments/1"),
        ("GET", "/api/v3/user"),
        ("POST", "/api/graphql"),
    ],
)
@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (403, {"Retry-After": 90}, 90),
        (429, {"Retry-After": 90}, 90),
        (403, {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": 1_000_200}, 201),
        (403, {}, 60),
    ],
)
def test_a_rate_limit_is_waited_out(code_host, comment, monkeypatch, request_line, status, headers, seconds):
    comment(code_host.github("app"), "Passed")
    pauses = []
    monkeypatch.setattr("onnxray.client.transport.time", SimpleNamespace(sleep=pauses.append))
    monkeypatch.setattr("onnxray.client.comments.time", SimpleNamespace(time=lambda: 1_000_000))
    code_host.rate_limits[request_line] = status, headers
    comment(code_host.github("app"), "Failed")
    (body,) = code_host.bodies(12)
    assert "Failed" in body and pauses == [seconds]


def test_a_rate_limit_of_an_hour_is_named_and_not_defied(code_host, comment):
    code_host.rate_limits["GET", "/api/v3/user"] = 403, {"Retry-After": 3600}
    log = comment(code_host.github(), "Failed")
    assert "rate limit ends in 3600 s" in log and "out of date" in log and "fork" not in log
    assert len(code_host.requests) == 1
