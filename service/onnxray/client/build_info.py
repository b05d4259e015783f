"""Where a build came from, as the CI system's variables tell it."""

from __future__ import annotations

import json
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

_MERGE_QUEUE = re.compile(r"refs/heads/gh-readonly-queue/(?P<base>.+)/pr-(?P<number>\d+)-\w+")
_JENKINS_MERGE = re.compile(rb"tree \w+\nparent (?P<head>\w+)\nparent \w+\nauthor Jenkins <nobody@nowhere>")


@dataclass(frozen=True)
class BuildInfo:
    """Its fields have the names of the upload's parameters."""

    commit: str | None = None  # Of a pull request: its author's, not a temporary merge.
    branch: str | None = None
    build_url: str | None = None
    pull_request: str | None = None
    base_branch: str | None = None


def detect_build(environment: Mapping[str, str]) -> BuildInfo:
    variables = {name: value for name, value in environment.items() if value}
    if "GITHUB_ACTIONS" in variables:
        build = _github(variables)
    elif "GITLAB_CI" in variables:
        build = _gitlab(variables)
    elif "JENKINS_URL" in variables or "JENKINS_HOME" in variables:
        build = _jenkins(variables)
    else:
        return BuildInfo()
    return build if build.pull_request else replace(build, base_branch=None)


def first_set(variables: Mapping[str, str], *names: str) -> str | None:
    return next((variables[name] for name in names if variables.get(name)), None)


def _github(variables: Mapping[str, str]) -> BuildInfo:
    server, repository, run = map(variables.get, ("GITHUB_SERVER_URL", "GITHUB_REPOSITORY", "GITHUB_RUN_ID"))
    on_tag = variables.get("GITHUB_REF_TYPE") == "tag"
    build = BuildInfo(
        variables.get("GITHUB_SHA"),
        None if on_tag else first_set(variables, "GITHUB_HEAD_REF", "GITHUB_REF_NAME"),
        f"{server}/{repository}/actions/runs/{run}" if server and repository and run else None,
    )
    event, ref = _github_event(variables), variables.get("GITHUB_REF", "")
    if "pull_request" in event:
        # GITHUB_SHA is a temporary merge here, and under pull_request_target a commit of the base.
        return _of_pull_request(build, event["pull_request"])
    if "workflow_run" in event:
        return _of_earlier_workflow(build, event["workflow_run"])
    if "pull_request" in event.get("issue", {}):
        # A comment's workflow runs on the default branch, and is not told the pull request's commit.
        return BuildInfo(build_url=build.build_url, pull_request=str(event["issue"]["number"]))
    if queued := _MERGE_QUEUE.fullmatch(ref):
        # A merge queue's commit is no temporary one: the base branch moves to it.
        return replace(build, pull_request=queued["number"], base_branch=queued["base"])
    if merged := re.fullmatch(r"refs/pull/(\d+)/merge", ref):
        # The event's file is out of reach, as in a container that was given only the variables.
        return replace(
            build, commit=None, pull_request=merged[1], base_branch=variables.get("GITHUB_BASE_REF")
        )
    return build


def _github_event(variables: Mapping[str, str]) -> dict[str, Any]:
    try:
        event = json.loads(Path(variables["GITHUB_EVENT_PATH"]).read_bytes())
    except (KeyError, OSError, ValueError):
        return {}
    return event if isinstance(event, dict) else {}


def _of_pull_request(build: BuildInfo, pull_request: Mapping[str, Any]) -> BuildInfo:
    head, base = pull_request.get("head", {}), pull_request.get("base", {})
    number = pull_request.get("number")
    return BuildInfo(
        head.get("sha"), head.get("ref"), build.build_url, str(number) if number else None, base.get("ref")
    )


def _of_earlier_workflow(build: BuildInfo, earlier: Mapping[str, Any]) -> BuildInfo:
    """The variables of a workflow that another one started describe the default branch, not what was built."""
    build = replace(build, commit=earlier.get("head_sha"), branch=earlier.get("head_branch"))
    if not earlier.get("event", "").startswith("pull_request"):
        return build
    if earlier.get("pull_requests"):
        return replace(_of_pull_request(build, earlier["pull_requests"][0]), commit=build.commit)
    return replace(build, branch=None)  # GitHub lists none for a fork, whose "main" is not ours.


def _gitlab(variables: Mapping[str, str]) -> BuildInfo:
    request = (
        "CI_EXTERNAL_PULL_REQUEST" if "CI_EXTERNAL_PULL_REQUEST_IID" in variables else "CI_MERGE_REQUEST"
    )
    return BuildInfo(
        # The first is set where the second is a temporary merge: for merged results and merge trains.
        first_set(variables, f"{request}_SOURCE_BRANCH_SHA", "CI_COMMIT_SHA"),
        first_set(variables, f"{request}_SOURCE_BRANCH_NAME", "CI_COMMIT_BRANCH"),
        first_set(variables, "CI_JOB_URL", "CI_PIPELINE_URL"),
        variables.get(f"{request}_IID"),
        variables.get(f"{request}_TARGET_BRANCH_NAME"),
    )


def _jenkins(variables: Mapping[str, str]) -> BuildInfo:
    """Reads a multibranch pipeline's variables, or those of the GitHub Pull Request Builder."""
    remote = variables.get("GIT_BRANCH", "").removeprefix("refs/remotes/").removeprefix("origin/")
    branch = first_set(variables, "CHANGE_BRANCH", "ghprbSourceBranch", "BRANCH_NAME") or remote or None
    commit = first_set(variables, "ghprbActualCommit", "GIT_COMMIT")
    return BuildInfo(
        _before_jenkins_merged(commit) if commit and "CHANGE_ID" in variables else commit,
        None if "TAG_NAME" in variables else branch,
        variables.get("BUILD_URL"),
        first_set(variables, "CHANGE_ID", "ghprbPullId"),
        first_set(variables, "CHANGE_TARGET", "ghprbTargetBranch"),
    )


def _before_jenkins_merged(commit: str) -> str:
    """Jenkins may merge the target into a pull request, and then no variable names the author's commit."""
    if not re.fullmatch(r"[0-9a-f]+", commit):
        return commit
    try:
        shown = subprocess.run(["git", "cat-file", "commit", commit], capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return commit
    merge = _JENKINS_MERGE.match(shown.stdout)
    return merge["head"].decode() if merge else commit
