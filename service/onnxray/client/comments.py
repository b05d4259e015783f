"""`push --comment`: one comment for each model on a GitHub or GitLab pull request, and GitHub's step summary.

Nothing here changes a push's exit code. Whatever goes wrong is a notice in the log. Every address is built from the
one that the CI system names: there is no default host, and no link is followed, so the token goes nowhere else.
"""

from __future__ import annotations

import itertools
import json
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from onnxray.client.arguments import is_token, is_web_address
from onnxray.client.build_info import BuildInfo, first_set
from onnxray.client.errors import RequestError
from onnxray.client.progress import note
from onnxray.client.transport import HttpClient, Response, json_body, with_retries
from onnxray.text.blocks import Links, Paragraph, to_markdown

_PAGE_SIZE = 100  # The most that either API gives.
_ANSWER_SECONDS = 60
_RETRIES = 3
_LONGEST_PAUSE_SECONDS = 600
_RATE_LIMIT_SECONDS = 60  # What GitHub asks for when its answer names no time.
_OWN_TOKEN = "ONNXRAY_COMMENT_TOKEN"


def publish(model: str, markdown: str, build: BuildInfo, *, notable: bool) -> None:
    """Creates or edits the model's comment. One that is not `notable` only ever replaces an earlier one."""
    _add_to_step_summary(markdown)
    if build.pull_request is None:
        note("This build is of no pull request, so there is nothing to comment on.")
        return
    marker = f"<!-- onnxray: {model} -->"
    body = f"{marker}\n\n{markdown}\n{_origin(build)}".rstrip()
    try:
        discussion = _find_discussion(os.environ, build.pull_request)
        # Each attempt looks for the comment again, since a request whose answer was lost may have created it.
        note(
            with_retries(lambda: _write(discussion, marker, body, notable), _RETRIES, _LONGEST_PAUSE_SECONDS)
        )
    except RequestError as error:
        note(f"Notice: no comment was written: {error} Any earlier comment is out of date.")
    except (ValueError, LookupError, TypeError, AttributeError):
        note("Notice: no comment was written: the API does not answer as GitHub and GitLab do.")


def _write(discussion: Discussion, marker: str, body: str, notable: bool) -> str:
    """Returns what was done, in a sentence."""
    own_name = discussion.own_name()
    for comment in discussion.comments():
        if comment.author == own_name and comment.body.startswith(marker):
            if comment.body != body:
                discussion.edit(comment, body)
            return "The comment is up to date."
    if not notable:
        return "The model is unchanged, so there is no comment."
    discussion.create(body)
    return "Wrote a comment."


def _origin(build: BuildInfo) -> str:
    """Says which commit the comment is about, since it is edited in place."""
    parts = []
    if build.commit:
        parts.append(to_markdown([Paragraph(f"For commit {build.commit[:12]}")]).strip())
    if build.build_url:
        parts.append(to_markdown([Links({"Build": build.build_url})]).strip())
    return " · ".join(parts)


def _add_to_step_summary(markdown: str) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as summary:
                summary.write(f"\n{markdown}")
        except OSError as error:
            note(f"Notice: the step summary cannot be written: {error.strerror}.")


@dataclass(frozen=True)
class Comment:
    id: int
    author: str | None  # None once the account is deleted.
    body: str


class Discussion(ABC):
    """One pull or merge request's comments."""

    _when_forbidden: str

    def __init__(self, api_url: str, comments_path: str, headers: Mapping[str, str]) -> None:
        if not is_web_address(api_url):
            raise RequestError("the API's address is not like https://git.example.com/api.")
        self._api = api_url.rstrip("/")
        self._comments = self._api + comments_path
        self._http = HttpClient(headers, self._explain)

    @abstractmethod
    def own_name(self) -> str:
        """Returns the name under which the token writes."""

    @abstractmethod
    def comments(self) -> Iterator[Comment]:
        """Yields every comment, oldest first."""

    @abstractmethod
    def edit(self, comment: Comment, body: str) -> None: ...

    def create(self, body: str) -> None:
        self._call("POST", self._comments, {"body": body})

    def _listed(self, query: str = "") -> Iterator[Any]:
        for page in itertools.count(1):
            url = f"{self._comments}?{query}per_page={_PAGE_SIZE}&page={page}"
            response = self._http.send("GET", url, None, _ANSWER_SECONDS)
            yield from json.loads(response.content)
            # A short page need not be the last: GitLab leaves out the notes that the token may not see.
            if 'rel="next"' not in response.headers.get("Link", ""):
                return

    def _call(self, method: str, url: str, document: object = None) -> Any:
        body = None if document is None else json_body(document)
        return json.loads(self._http.send(method, url, body, _ANSWER_SECONDS).content)

    def _explain(self, response: Response) -> RequestError:
        reason = f"{self._api} answered {response.status} {response.reason}"
        with suppress(ValueError, LookupError, TypeError):
            reason += f" ({json.loads(response.content)['message']})"
        if (seconds := _rate_limit_seconds(response, reason)) is not None:
            message = f"{reason}. Its rate limit ends in {seconds} s."
            return RequestError(message, 429, None, seconds <= _LONGEST_PAUSE_SECONDS, seconds)
        advice = f" {self._when_forbidden}" if response.status in (401, 403, 404) else ""
        return response.as_error(f"{reason}.{advice}")


def _rate_limit_seconds(response: Response, reason: str) -> int | None:
    """Returns how long to wait, if the answer is that of a rate limit. GitHub gives those as 403 too."""
    if response.status not in (403, 429):
        return None
    wait, reset = response.headers.get("Retry-After", ""), response.headers.get("X-RateLimit-Reset", "")
    if wait.isdecimal():
        return int(wait)
    if response.headers.get("X-RateLimit-Remaining") == "0" and reset.isdecimal():
        return max(int(reset) - int(time.time()), 0) + 1
    return _RATE_LIMIT_SECONDS if response.status == 429 or "rate limit" in reason.lower() else None


class GitHub(Discussion):
    _when_forbidden = "A fork's token is read-only; any other job needs the permission pull-requests: write."

    def __init__(self, variables: Mapping[str, str], number: str) -> None:
        advice = "Pass the job's token to this step as GITHUB_TOKEN."
        token = _token(first_set(variables, _OWN_TOKEN, "GITHUB_TOKEN", "GH_TOKEN"), advice)
        headers = {"Authorization": f"Bearer {token}", "Accept": "application/vnd.github+json"}
        self._issues = f"/repos/{quote(variables['GITHUB_REPOSITORY'])}/issues"
        self._graphql_url = variables.get("GITHUB_GRAPHQL_URL", "")
        super().__init__(variables["GITHUB_API_URL"], f"{self._issues}/{number}/comments", headers)

    def own_name(self) -> str:
        try:
            return str(self._call("GET", f"{self._api}/user")["login"])
        except RequestError as error:
            if error.status != 403:
                raise
        # The token is an app's, as a job's own is. Only GraphQL says which app.
        if is_web_address(self._graphql_url):
            try:
                answer = self._call("POST", self._graphql_url, {"query": "{ viewer { login } }"})
                login = answer["data"]["viewer"]["login"]
                return f"{login.removesuffix('[bot]')}[bot]"
            except RequestError as error:
                if error.status == 429:  # A guess at the name could leave an earlier comment standing.
                    raise
            except (LookupError, TypeError):
                pass
        return "github-actions[bot]"

    def comments(self) -> Iterator[Comment]:
        for item in self._listed():
            yield Comment(int(item["id"]), (item.get("user") or {}).get("login"), item.get("body") or "")

    def edit(self, comment: Comment, body: str) -> None:
        self._call("PATCH", f"{self._api}{self._issues}/comments/{comment.id}", {"body": body})


class GitLab(Discussion):
    _when_forbidden = "The token needs the api scope and at least the Reporter role."

    def __init__(self, variables: Mapping[str, str], project: str, number: str) -> None:
        advice = "CI_JOB_TOKEN cannot write notes, so set GITLAB_TOKEN to a project access token."
        token = _token(first_set(variables, _OWN_TOKEN, "GITLAB_TOKEN"), advice)
        notes = f"/projects/{quote(project, safe='')}/merge_requests/{number}/notes"
        super().__init__(variables["CI_API_V4_URL"], notes, {"PRIVATE-TOKEN": token})

    def own_name(self) -> str:
        return str(self._call("GET", f"{self._api}/user")["username"])

    def comments(self) -> Iterator[Comment]:
        for item in self._listed("order_by=created_at&sort=asc&"):
            yield Comment(int(item["id"]), (item.get("author") or {}).get("username"), item.get("body") or "")

    def edit(self, comment: Comment, body: str) -> None:
        self._call("PUT", f"{self._comments}/{comment.id}", {"body": body})


def _find_discussion(variables: Mapping[str, str], number: str) -> Discussion:
    """Returns the discussion of this pull request, on the code host that the variables name."""
    if not (number.isascii() and number.isdecimal()):
        raise RequestError(f"{number!r} is not the number of a pull request.")
    if variables.get("GITHUB_API_URL") and variables.get("GITHUB_REPOSITORY"):
        return GitHub(variables, number)
    # A fork's pipeline belongs to another project than its merge request does.
    project = first_set(variables, "CI_MERGE_REQUEST_PROJECT_ID", "CI_PROJECT_ID")
    if variables.get("CI_API_V4_URL") and project and not variables.get("CI_EXTERNAL_PULL_REQUEST_IID"):
        return GitLab(variables, project, number)
    raise RequestError(
        "no code host is named. Set GITHUB_API_URL and GITHUB_REPOSITORY, or CI_API_V4_URL and CI_PROJECT_ID."
    )


def _token(given: str | None, advice: str) -> str:
    token = (given or "").strip()
    if not token or not is_token(token):
        raise RequestError(f"there is no usable token. {advice}")
    return token
