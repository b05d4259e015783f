import json
import subprocess

import pytest

from onnxray.client.build_info import BuildInfo, detect_build
from tests.support.servers import program

GITHUB = {
    "GITHUB_ACTIONS": "true",
    "GITHUB_SHA": "abc",
    "GITHUB_REF_NAME": "main",
    "GITHUB_HEAD_REF": "",
    "GITHUB_SERVER_URL": "https://git.example.com",
    "GITHUB_REPOSITORY": "ml/models",
    "GITHUB_RUN_ID": "9",
}
GITLAB = {"GITLAB_CI": "true", "CI_COMMIT_SHA": "abc", "CI_JOB_URL": "https://ci.example.com/9"}
JENKINS = {
    "JENKINS_URL": "https://ci.example.com/",
    "GIT_COMMIT": "abc",
    "BUILD_URL": "https://ci.example.com/9",
}


@pytest.mark.parametrize(
    ("environment", "branch"),
    [
        (GITHUB, "main"),
        (GITHUB | {"GITHUB_REF_NAME": "12/merge", "GITHUB_HEAD_REF": "fix/pad"}, "fix/pad"),
        (GITHUB | {"GITHUB_REF_NAME": "v1", "GITHUB_REF_TYPE": "tag"}, None),
        (GITLAB | {"CI_COMMIT_BRANCH": "main"}, "main"),
        (GITLAB | {"CI_MERGE_REQUEST_SOURCE_BRANCH_NAME": "fix/pad"}, "fix/pad"),
        (GITLAB | {"CI_COMMIT_TAG": "v1", "CI_COMMIT_REF_NAME": "v1"}, None),
        (JENKINS | {"GIT_BRANCH": "origin/fix/pad"}, "fix/pad"),
        (JENKINS | {"BRANCH_NAME": "PR-12", "CHANGE_BRANCH": "fix/pad"}, "fix/pad"),
        (JENKINS | {"BRANCH_NAME": "v1", "TAG_NAME": "v1"}, None),
    ],
)
def test_a_ci_system_is_recognised(environment, branch):
    on_github = "GITHUB_ACTIONS" in environment
    url = "https://git.example.com/ml/models/actions/runs/9" if on_github else "https://ci.example.com/9"
    assert detect_build(environment) == BuildInfo("abc", branch, url)


def test_stray_variables_are_not_a_build():
    assert detect_build({"GIT_COMMIT": "abc"}) == BuildInfo()


PULL_REQUEST = {"number": 12, "head": {"sha": "author", "ref": "topic"}, "base": {"ref": "main"}}
AUTHORS = ("author", "topic", "12", "main")
EARLIER = {"event": "pull_request", "head_sha": "author", "head_branch": "topic"}
QUEUE = "gh-readonly-queue/release/2/pr-12-0f3c"


def origin(environment):
    build = detect_build(environment)
    return build.commit, build.branch, build.pull_request, build.base_branch


@pytest.mark.parametrize(
    ("event", "ref", "expected"),
    [
        ({"after": "abc"}, "refs/heads/main", ("abc", "main", None, None)),
        ({"pull_request": PULL_REQUEST}, "refs/pull/12/merge", AUTHORS),
        ({"pull_request": PULL_REQUEST}, "refs/heads/main", AUTHORS),  # pull_request_target
        ({"merge_group": {}}, f"refs/heads/{QUEUE}", ("abc", QUEUE, "12", "release/2")),
        ({"workflow_run": EARLIER | {"pull_requests": [PULL_REQUEST]}}, "refs/heads/main", AUTHORS),
        ({"workflow_run": EARLIER | {"pull_requests": []}}, "refs/heads/main", ("author", None, None, None)),
        ({"issue": {"number": 12, "pull_request": {}}}, "refs/heads/main", (None, None, "12", None)),
        (None, "refs/pull/12/merge", (None, "12/merge", "12", None)),
    ],
)
def test_githubs_events(tmp_path, event, ref, expected):
    (tmp_path / "event.json").write_text(json.dumps(event) if event else "")
    names = {"GITHUB_REF": ref, "GITHUB_REF_NAME": ref.split("/", 2)[2]}
    assert origin(GITHUB | names | {"GITHUB_EVENT_PATH": str(tmp_path / "event.json")}) == expected


@pytest.mark.parametrize(("commit", "source"), [("author", ""), ("merged-result", "author")])
def test_gitlabs_merge_requests(commit, source):
    request = {
        "IID": "12",
        "SOURCE_BRANCH_SHA": source,
        "SOURCE_BRANCH_NAME": "topic",
        "TARGET_BRANCH_NAME": "main",
    }
    variables = {f"CI_MERGE_REQUEST_{name}": value for name, value in request.items()}
    assert origin(GITLAB | variables | {"CI_COMMIT_SHA": commit}) == AUTHORS


def test_a_merge_by_jenkins_is_undone_and_one_by_the_author_is_not(tmp_path, monkeypatch):
    def git(*arguments, name="Author", email="author@example.com"):
        identity = {f"GIT_{role}_NAME": name for role in ("AUTHOR", "COMMITTER")}
        identity |= {f"GIT_{role}_EMAIL": email for role in ("AUTHOR", "COMMITTER")}
        return subprocess.check_output([program("git"), *arguments], env=identity, text=True).strip()

    monkeypatch.chdir(tmp_path)
    git("init", "-q")
    tree = git("write-tree")
    head, base = (git("commit-tree", tree, "-m", message) for message in ("head", "base"))
    merge = ("commit-tree", tree, "-m", "merge", "-p", head, "-p", base)
    by_jenkins, by_author = git(*merge, name="Jenkins", email="nobody@nowhere"), git(*merge)
    change = JENKINS | {"CHANGE_ID": "12", "CHANGE_BRANCH": "topic", "CHANGE_TARGET": "main"}
    for built, recorded in ((by_jenkins, head), (by_author, by_author), (head, head), ("abc", "abc")):
        assert origin(change | {"GIT_COMMIT": built}) == (recorded, "topic", "12", "main")
