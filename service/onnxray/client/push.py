"""`onnxray push`: upload a model or a bundle from a build, and pass or fail that build."""

from __future__ import annotations

import json
import os
import posixpath
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from urllib.parse import urlencode

from onnxray.client import comments
from onnxray.client.arguments import Parser, add_service_options, model_name, whole_number
from onnxray.client.build_info import BuildInfo, detect_build
from onnxray.client.errors import (
    PASSED,
    POLICY_FAILED,
    BadUsage,
    CommandError,
    NoModel,
    RequestError,
    unreadable,
)
from onnxray.client.progress import Wait, note
from onnxray.client.service import Client, Json, Parameters, pause_after, version_path
from onnxray.client.transport import Body, Response, json_body
from onnxray.client.uploads import UploadBody, store_samples
from onnxray.modelfile.locations import local_data_files
from onnxray.modelfile.part_names import is_hidden, name_parts
from onnxray.report.errors import ModelError
from onnxray.text.blocks import Block, Paragraph, Title, to_markdown
from onnxray.text.junit import JunitCase, to_junit
from onnxray.text.plain import print_text, to_text
from onnxray.text.units import format_bytes, plural

DESCRIPTION = """Upload a model or a bundle, await its analysis and runs, and print the policy's verdict.

Exits 0 if it passed, 1 if the policy failed, 2 on bad usage or a bad policy file, 3 if the analysis failed,
and 4 if the service is unreachable, refuses, loses a run that the verdict needs or does not finish in time."""

_LARGEST_POLICY = 1 << 20  # More than the service takes, so that it refuses a file that is cut here.
_NO_MODEL_CODES = (
    *("empty_file", "git_lfs_pointer", "truncated", "not_onnx", "limit_exceeded"),
    *("invalid_archive", "invalid_path"),
)
_VERDICT_FIELDS = ("passed", "baseline", "results")
_NO_VERDICT = "Failed before the policy could be checked."


def add_arguments(parser: Parser) -> None:
    parser.argument(
        "file", "FILE", "A model or an archive, or a bundle's folder. Data files go along.", type=Path
    )
    parser.option("--model", "NAME", "The model's name; its first push creates it.", type=model_name)
    parser.option(
        "--bundle",
        "NAME",
        "In place of --model: push every .onnx file in the folder, as one release.",
        type=model_name,
    )
    add_service_options(parser)
    parser.option(
        "--policy", "FILE", "The policy. Default: the stored one, or else to forbid any error.", type=Path
    )
    parser.option("--samples", "PATH", "Inputs to run it on, with any expected outputs.", type=Path)
    parser.option("--version", "LABEL", "The version's label. Default: the next integer.")
    parser.option("--commit", "SHA", "The commit. Default: from GitHub Actions, GitLab CI or Jenkins.")
    parser.option("--branch", "NAME", "The branch. Default: from the CI system.")
    parser.option("--build-url", "URL", "The build's page. Default: from the CI system.")
    parser.option("--pull-request", "NUMBER", "The pull request. Default: from the CI system.")
    parser.option("--base-branch", "NAME", "The branch that it merges into. Default: from the CI system.")
    parser.repeated("--tag", "KEY=VALUE", "A tag to keep with the version, and to search by.")
    parser.repeated("--dim", "NAME=SIZE", "The size of a named dimension.")
    parser.repeated("--shape", "INPUT=1x3x224x224", "An input's whole shape.")
    parser.repeated("--value", "INPUT=VALUE", "The value of a small input, such as a flag.")
    parser.option("--accept", "REASON", "Let this version through the rules that it fails.")
    parser.switch("--comment", "Keep one comment on the pull request.")
    parser.option("--markdown", "FILE", "Write the verdict and the diff here.", type=Path)
    parser.option("--junit", "FILE", "Write the verdict here as JUnit XML.", type=Path)
    parser.switch("--json", "Print the verdict, label and link as JSON.")
    parser.option(
        "--timeout",
        "SECONDS",
        "How long to wait for the analysis and runs. Default: 1800.",
        type=whole_number(),
        default=1800,
    )


def run(options: Namespace) -> int:
    # This finds a path that cannot be written before the upload, and leaves no older build's verdict.
    _write_file(options.markdown, "")
    _write_file(options.junit, "")
    build = _build(options)
    push = _push(options)
    try:
        policy = push.preflight(options.policy)
        _upload(push, build, options)
        verdict = _judge(push, policy, options)
        _report(push, verdict, options)
    except CommandError as error:
        markdown = _error_markdown(push.subject, error)
        _write_file(options.markdown, markdown)
        _write_file(options.junit, _error_junit(push.subject, error))
        if options.comment:
            comments.publish(push.comment_key, markdown, build, notable=True)
        raise
    if options.comment:
        _comment(push, build)
    return PASSED if verdict["passed"] else POLICY_FAILED


def _comment(push: ModelPush, build: BuildInfo) -> None:
    try:
        comment = push.rendered_verdict("comment")
    except RequestError as error:
        note(f"Notice: no comment was written: {error}")
    else:
        notable = comment.headers.get("Onnxray-Notable") != "false"
        comments.publish(push.comment_key, comment.text, build, notable=notable)


def _push(options: Namespace) -> ModelPush:
    if bool(options.model) == bool(options.bundle):
        raise BadUsage("Give either --model NAME for one model, or --bundle NAME for a folder of them.")
    client = Client(options.url, options.token, options.retries)
    if options.model:
        return ModelPush(client, options.model, options.file)
    if options.samples:
        raise BadUsage(
            "Samples belong to one model, so --samples does not go with --bundle. "
            f"PUT them to /api/v1/models/{options.bundle}.PART/samples/default."
        )
    return BundlePush(client, options.bundle, options.file)


def _build(options: Namespace) -> BuildInfo:
    """Returns what the CI system says of this build, with the options in place of what they name."""
    detected = detect_build(os.environ)
    given = {name: getattr(options, name) for name in asdict(detected) if getattr(options, name)}
    build = replace(detected, **given)
    if options.base_branch and not build.pull_request:
        raise BadUsage("--base-branch belongs to a pull request. Give --pull-request too.")
    return build


def _upload(push: ModelPush, build: BuildInfo, options: Namespace) -> None:
    samples = store_samples(push.client, push.model, options.samples) if options.samples else None
    single = {"version": options.version, "samples": samples, "gated": "true", **asdict(build)}
    parameters = [(name, value) for name, value in single.items() if value]
    for name in ("tag", "dim", "shape", "value"):
        parameters += [(name, value) for value in getattr(options, name)]
    push.upload(parameters)


def _judge(push: ModelPush, policy: Body | None, options: Namespace) -> Json:
    wait = Wait(options.timeout)
    push.await_analysis(wait)
    push.log_problems()
    verdict = push.record_verdict(policy, wait)
    # A blank reason accepts nothing, so a pipeline can pass a variable that is usually empty.
    reason = (options.accept or "").strip()
    return push.accept_failures(verdict, reason) if reason and not verdict["passed"] else verdict


def _report(push: ModelPush, verdict: Json, options: Namespace) -> None:
    text = "" if options.json else push.rendered_verdict("text").text
    ending: list[Block] = []
    diff_markdown = ""
    try:
        push.log_runs(verdict)
        if verdict["baseline"] is not None:
            path, sides = push.diff_request(verdict["baseline"])
            if options.markdown:
                diff_markdown = "\n" + push.client.request("GET", path, [*sides, ("format", "markdown")]).text
            if not options.json:
                headline = push.client.fetch(["headline"], "GET", path, sides)["headline"]
                ending.append(
                    Paragraph(f"{headline} {push.diff_page(verdict['baseline'])}".strip(), "Changes")
                )
    except RequestError as error:
        note(f"The verdict stands, but the runs or the diff could not be fetched: {error}")

    if options.markdown:
        markdown = push.rendered_verdict("markdown").text
        _write_file(options.markdown, f"{markdown}{diff_markdown}\nReport: <{push.page}>\n")
    if options.junit:
        _write_file(options.junit, push.rendered_verdict("junit").text)
    if options.json:
        answer = {push.kind: push.model, "version": push.label, "url": push.page, **verdict}
        print(json.dumps(answer, indent=2), flush=True)
    else:
        print_text(f"{text}\n{to_text([*ending, Paragraph(push.page, 'Report')])}")


def _write_file(path: Path | None, text: str) -> None:
    if path is not None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise BadUsage(f"{path} cannot be written: {error.strerror}.") from None


def _error_markdown(subject: str, error: CommandError) -> str:
    label = "The file could not be analysed" if isinstance(error, NoModel) else "The push did not finish"
    return to_markdown([Title(f"Failed: {subject}"), Paragraph(str(error), label), Paragraph(_NO_VERDICT)])


def _error_junit(subject: str, error: CommandError) -> str:
    return to_junit(subject, [JunitCase("push", "failed", str(error))], [_NO_VERDICT])


@dataclass
class ModelPush:
    """One file on its way to becoming a version. Each step raises a CommandError if it cannot go on."""

    kind = "model"

    client: Client
    model: str
    file: Path
    label: str | None = None  # Known once the upload is stored.
    build: Parameters = field(default_factory=list)  # Tells this build from others of the same version.

    @property
    def subject(self) -> str:
        return self.model if self.label is None else f"{self.model}@{self.label}"

    @property
    def path(self) -> str:
        return version_path(self.model, self.label or "", self.kind)

    @property
    def page(self) -> str:
        return self.client.url + self.path

    @property
    def owner_path(self) -> str:
        return f"/{self.kind}s/{self.model}"

    @property
    def comment_key(self) -> str:
        """Identifies this model's comment among those of a pull request."""
        return self.model

    def check_files(self) -> None:
        if self.file.is_dir():
            raise BadUsage(
                f"{self.file} is a folder. Give a model's file, or push them all with --bundle NAME."
            )
        _read_start(self.file, 0)

    def preflight(self, policy_file: Path | None) -> Body | None:
        """Finds a missing file, a bad token or a bad policy before the long upload. Returns the policy."""
        self.check_files()
        policy = None
        if policy_file is not None:
            text = _read_start(policy_file, _LARGEST_POLICY)
            if not text:  # The service would take this for no policy at all.
                raise BadUsage(f"{policy_file}: The policy is empty. Give it limits, targets, forbid or run.")
            policy = Body(text, "application/yaml")
        try:
            self.client.request("POST", f"{self.owner_path}/preflight", body=policy)
        except RequestError as error:
            if error.code in ("invalid_policy", "limit_exceeded"):
                raise BadUsage(f"{policy_file}: {error.message}") from None
            raise
        return policy

    def form(self) -> tuple[UploadBody, str]:
        """Returns the body of the upload, and what it holds in words."""
        data: dict[str, Path] = {}
        with suppress(ModelError):  # An archive, or no model at all: the service will say which.
            data = local_data_files(self.file)
        files = f" and {plural(len(data), 'data file')}" if data else ""
        return UploadBody({self.file.name: self.file}, data), self.file.name + files

    def upload(self, parameters: Parameters) -> None:
        try:
            form, contents = self.form()
        except OSError as error:
            raise unreadable(self.file, error) from None
        note(f"Uploading {contents} ({format_bytes(form.file_bytes)}) to {self.client.url}")
        path, body = f"{self.owner_path}/versions", Body(form, form.content_type)
        try:
            version = self.client.fetch(["version"], "POST", path, parameters, body)
        except RequestError as error:
            if error.status == 422 and error.code in _NO_MODEL_CODES:
                raise NoModel(f"{self.file}: {error}") from None
            raise
        self.label = version["version"]
        self.build = [(name, value) for name, value in parameters if name in ("branch", "pull_request")]

    def await_analysis(self, wait: Wait) -> None:
        while True:
            wait.report(f"Waiting for the analysis of {self.subject}")
            sent = time.monotonic()
            version = self.client.fetch(["status"], "GET", self.path, wait=wait)
            if version["status"] == "succeeded":
                return
            if error := self.error_of(version):
                raise NoModel(f"{self.file}: {error['message']} ({error['code']})")
            if not wait.remaining:
                raise RequestError(
                    f"{self.subject} is still {version['status']} after {wait.seconds} s. Is a worker up?"
                )
            pause_after(sent)

    def record_verdict(self, policy: Body | None, wait: Wait) -> Json:
        """Returns the verdict of this policy, or else of the stored one, once the runs that it needs have ended."""
        route, parameters = (
            ("check", [("record", "true"), *self.build]) if policy else ("verdict", self.build)
        )
        return self.client.fetch(_VERDICT_FIELDS, "POST", f"{self.path}/{route}", parameters, policy, wait)

    def accept_failures(self, verdict: Json, reason: str) -> Json:
        """Accepts the rules that the verdict failed, for this version alone. Returns the new verdict."""
        rules = [result["rule"] for result in verdict["results"] if result["status"] == "failed"]
        body = json_body({"reason": reason, "rules": rules})
        self.client.request("POST", f"{self.path}/acceptances", self.build, body)
        return self.client.fetch(_VERDICT_FIELDS, "GET", f"{self.path}/verdict", self.build)

    def rendered_verdict(self, form: str) -> Response:
        """Returns the recorded verdict as text, markdown, junit or comment."""
        return self.client.request("GET", f"{self.path}/verdict", [("format", form), *self.build])

    def error_of(self, version: Json) -> Json | None:
        return version.get("error")

    def diff_request(self, baseline: str) -> tuple[str, Parameters]:
        """Returns the path and the parameters that give the diff from the baseline."""
        return "/diff", [("base", f"{self.model}@{baseline}"), ("head", self.subject)]

    def diff_page(self, baseline: str) -> str:
        return f"{self.client.url}/diff?{urlencode(self.diff_request(baseline)[1], safe='@')}"

    def log_problems(self) -> None:
        """Logs the model's errors and any unused size, whatever the policy says."""
        for finding in self.client.fetch(["items"], "GET", f"{self.path}/findings")["items"]:
            if finding["severity"] == "error" or finding["code"] == "unknown_dim":
                note(f"Finding {_described(finding)}")

    def log_runs(self, verdict: Json) -> None:
        """Says what the version's runs found, except what the verdict says anyway."""
        said = {finding["message"] for finding in verdict["findings"]}
        said.update(quote for result in verdict["results"] for quote in result["quotes"])
        lines: dict[str, str] = {}
        for run in self.client.fetch(["items"], "GET", f"{self.path}/runs")["items"]:
            if run["status"] != "ended":
                note(f"Run {run['id']} has not ended, and the verdict does not depend on the rest of it.")
            elif run["outcome"] == "not_tried":
                reason = run["error"]["message"]
                lines.setdefault(reason, f"Run {run['id']} was not tried: {reason}")
            for finding in run["findings"]:
                lines.setdefault(finding["message"], f"Run {run['id']} found {_described(finding)}")
        for message, line in lines.items():
            if message not in said:
                note(line)


@dataclass
class BundlePush(ModelPush):
    """`model` is the bundle's name, and `file` its folder or archive."""

    kind = "bundle"

    models: dict[str, Path] = field(default_factory=dict)  # These two are by their paths in the folder.
    data: dict[str, Path] = field(default_factory=dict)

    @property
    def comment_key(self) -> str:
        return f"bundle {self.model}"

    def check_files(self) -> None:
        if not self.file.is_dir():
            super().check_files()
            return
        try:
            for path in name_parts(self.model, _files_under(self.file)).values():
                self._add_part(path)
        except ModelError as error:
            failure = NoModel if error.code == "not_onnx" else BadUsage
            raise failure(f"{self.file}: {error.message}") from None
        except OSError as error:
            raise unreadable(Path(error.filename or self.file), error) from None

    def form(self) -> tuple[UploadBody, str]:
        if not self.models:
            return UploadBody({self.file.name: self.file}, {}), self.file.name
        data = {name: path for name, path in self.data.items() if name not in self.models}
        contents = plural(len(self.models), "model")
        if data:
            contents += f" and {plural(len(data), 'data file')}"
        return UploadBody(self.models, data), contents

    def error_of(self, version: Json) -> Json | None:
        for part in version["parts"]:
            if part["status"] == "failed":
                return {**part["error"], "message": f"{part['path']}: {part['error']['message']}"}
        return None

    def log_problems(self) -> None:
        """Logs the parts and any unused size, which a verdict omits if the baseline had it too."""
        release = self.client.fetch(["parts", "findings"], "GET", self.path)
        note(f"Parts: {', '.join(part['part'] for part in release['parts'])}")
        for finding in release["findings"] or ():
            if finding["code"] == "unknown_dim":
                note(f"Finding {_described(finding)}")

    def log_runs(self, verdict: Json) -> None:
        """Does nothing, since the verdict has what the parts' runs found."""

    def diff_request(self, baseline: str) -> tuple[str, Parameters]:
        return f"{self.owner_path}/diff", [("base", baseline), ("head", self.label or "")]

    def diff_page(self, baseline: str) -> str:
        return ""  # The release's own page has the changes.

    def _add_part(self, path: str) -> None:
        self.models[path] = self.file / path
        try:
            data = local_data_files(self.models[path])
        except ModelError as error:
            raise NoModel(f"{self.models[path]}: {error.message} ({error.code})") from None
        for location, file in data.items():
            self.data[posixpath.join(posixpath.dirname(path), location)] = file


def _files_under(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yields the paths of the files in a folder and below it. Links are followed, unless they lead back up."""
    parents = (*parents, folder.resolve())
    for name in os.listdir(folder):
        entry = folder / name
        if is_hidden(name):
            continue
        if not entry.is_dir():
            yield name
        elif not any(parent.is_relative_to(entry.resolve()) for parent in parents):
            yield from (f"{name}/{path}" for path in _files_under(entry, parents))


def _described(finding: Json) -> str:
    return f"({finding['severity']}) {finding['code']}: {finding['message']} {finding['advice']}"


def _read_start(path: Path, most_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most_bytes)
    except OSError as error:
        raise unreadable(path, error) from None
