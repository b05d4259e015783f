"""What the service and a runner on another machine send each other."""

from onnxray.report.base import Json, Record
from onnxray.report.changed_samples import ChangedSamples
from onnxray.report.runs import Machine, Profile, Run, Runtime, TaskChoice

# The most that a posted result may weigh, as JSON.
LARGEST_RESULT_BYTES = 8_000_000
LARGEST_REPRODUCER_BYTES = 4 * 2**20  # Zipped. In base64, it leaves room for the rest of a result.


class RunnerDescription(Record):
    runtime: Runtime
    machine: Machine


class JobFile(Record):
    path: str
    sha256: str
    bytes: int


class JobModel(Record):
    """A version's files, and the sizes and values that it was analysed at."""

    name: str  # MODEL@LABEL
    model: JobFile
    data: list[JobFile]
    dims: dict[str, int]
    shapes: dict[str, list[int]]
    values: dict[str, Json]

    @property
    def files(self) -> list[JobFile]:
        return [self.model, *self.data]


class RunnerJob(Record, kw_only=True):
    """One attempt at a run."""

    id: str  # Names the attempt in later requests.
    run: int
    lease_seconds: float  # The job is given to another attempt unless its lease is renewed within this time.
    run_seconds: float
    head: JobModel
    against: JobModel | None
    samples: JobFile | None  # Its `path` is the set's name.
    dims: dict[str, int]
    shapes: dict[str, list[int]]
    values: dict[str, Json]
    task: TaskChoice | None = None
    # Whether to search for a wrong attribute if it misses the expected outputs.
    seeks_attribute: bool = False

    @property
    def files(self) -> list[JobFile]:
        base = self.against.files if self.against else []
        samples = [self.samples] if self.samples else []
        return [*self.head.files, *base, *samples]


class JobOffer(Record):
    """With no job, `ask_again` says that one has come up while the request waited."""

    job: RunnerJob | None
    ask_again: bool = False


class JobOutcome(Record):
    run: Run
    profile: Profile | None = None
    changed_samples: ChangedSamples | None = None
    reproducer: bytes | None = None  # A zip archive of what `run --reproducer` writes.
