"""What the registry gives its callers."""

from dataclasses import dataclass
from datetime import datetime
from typing import Generic, Literal, TypeVar

from onnxray.report.base import Record
from onnxray.report.structure import Summary

T = TypeVar("T")

AnalysisStatus = Literal["queued", "running", "succeeded", "failed"]


class Failure(Record):
    code: str
    message: str

    @property
    def is_of_machine(self) -> bool:
        """Whether a job failed by lost processes or files, which says nothing about the model."""
        return self.code == "file_missing" or self.code.endswith("_crashed")


class Pushed(Record, kw_only=True):
    """What a model's version and a bundle's have alike: where it came from, and how it stands."""

    commit: str | None
    branch: str | None
    pull_request: str | None
    base_branch: str | None
    build_url: str | None
    tags: dict[str, str]
    aliases: list[str]
    verdict: Literal["passed", "failed"] | None  # As recorded for its build. None if no rule was checked.
    created_at: datetime


class Version(Pushed):
    """One upload. While it is analysed again, and if that fails, it keeps its summary and its report."""

    model: str
    version: str
    status: AnalysisStatus
    error: Failure | None
    summary: Summary | None
    finding_counts: dict[str, int] | None  # By severity.
    sha256: str  # Of the model file.
    analysed_at: datetime | None
    analyser_version: str | None
    files_kept: bool
    derived_from: str | None  # The MODEL@VERSION that a fix made it from.
    pushed_to: str | None  # The last branch that pushed it again, as after a fast-forward merge.
    data_complete: bool | None  # False if a data file is missing or cut short. None until there is a report.

    @property
    def subject(self) -> str:
        return f"{self.model}@{self.version}"

    @property
    def pending(self) -> bool:
        return self.status in ("queued", "running")


class Model(Record):
    name: str
    version_count: int
    latest: Version | None
    aliases: dict[str, str]  # Each one's version label.
    has_policy: bool
    created_at: datetime
    updated_at: datetime  # Of its last upload.


class Alias(Record):
    alias: str
    version: str
    updated_at: datetime


class UploadedFile(Record):
    path: str
    role: Literal["model", "data"]
    bytes: int
    sha256: str


class HistoryPoint(Record):
    """The figures of one analysed version."""

    version: str
    created_at: datetime
    commit: str | None
    branch: str | None
    file_bytes: int
    weight_bytes: int
    parameter_count: int
    node_count: int
    macs: int | None
    macs_complete: bool
    peak_activation_bytes: int | None
    peak_activation_complete: bool
    opset: int | None
    dims: dict[str, int]
    working_memory_bytes: int | None  # A lower bound unless `peak_activation_complete`.
    kv_cache_bytes_per_token: int | None
    verdict: Literal["passed", "failed"] | None  # As recorded for its build. None if no rule was checked.


class AcceptedRegression(Record):
    reason: str
    rules: list[str]
    accepted_by: str | None  # The token's name.
    created_at: datetime
    lasting: bool  # It also covers the change's later commits and its merge, if they are no worse.


@dataclass(frozen=True)
class Window:
    """Which part of a list. Lists of versions take a cursor, which stays quick and right at any depth."""

    limit: int = 100
    offset: int = 0
    cursor: int | None = None

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.limit)

    def following(self, total: int) -> "Window | None":
        return Window(self.limit, self.span.stop) if self.span.stop < total else None


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]
    total: int
    next: Window | None
    total_complete: bool = True  # If false, `total` is a lower bound.


def page_of(items: list[T], window: Window) -> Page[T]:
    return Page(items[window.span], len(items), window.following(len(items)))
