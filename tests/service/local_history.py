"""A model's or a bundle's history in the real registry, with its jobs done in this process, which is quick."""

import tempfile
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa

import onnxray_workers.kinds  # noqa: F401
from onnxray.db import tables
from onnxray.db.migrate import migrate
from onnxray.modelfile.archives import Member, ModelFiles
from onnxray.modelfile.parts import split_into_parts
from onnxray.registry import Access, Catalog, Registry, unattended
from onnxray.registry.bundles import edits as bundle_edits
from onnxray.registry.bundles import uploads as bundle_uploads
from onnxray.registry.bundles.verdicts import ReleaseGate
from onnxray.registry.history import policies
from onnxray.registry.history.builds import Origin
from onnxray.registry.jobs import queue
from onnxray.registry.versions import edits, files, uploads
from onnxray.registry.versions.verdicts import VersionGate
from onnxray.settings import Settings
from onnxray_workers.kind import KINDS, Context
from tests.service.samples import digest

MAIN = Origin("main", gated=True)
NAME = "net"


def pull_request(number, branch=None):
    return Origin(branch or f"topic-{number}", str(number), "main", gated=True)


class LocalHistory:
    """No worker takes its runs, so a policy that needs one never gets its verdict."""

    def __init__(self, folder, kind):
        self.folder, self.kind = folder, kind
        self.registry = Registry(Settings(data_dir=folder, retention_days=1))
        migrate(self.registry.database)
        (folder / "files").mkdir(exist_ok=True)
        self.catalog = Catalog(self.registry, Access())
        self.gate_type = VersionGate if kind == "model" else ReleaseGate
        self.model = NAME if kind == "model" else f"{NAME}.part"

    def close(self):
        self.registry.database.engine.dispose()

    def gate(self, label, origin=None):
        return self.gate_type(self.catalog, NAME, label, origin)

    def policy(self, text):
        return policies.read_policy(self.catalog, self.gate_type.history, text.encode())

    def store_policy(self, text):
        policies.store_policy(self.catalog, self.gate_type.history, NAME, text.encode(), lambda _: True)

    def upload(self, content, origin=MAIN, data=None, pattern=None, **fields):
        """Returns the label, once the upload is analysed."""
        members = []
        for name, each in {"part.onnx": content, **(data or {})}.items():
            path = Path(tempfile.mkdtemp(dir=self.folder)) / name
            path.write_bytes(each)
            members.append(Member(name, path, len(each), digest(each)))
        fields |= {"origin": origin, "run": False}
        if self.kind == "model":
            upload = uploads.Upload(NAME, ModelFiles(members[0], members[1:]), **fields)
            version, _ = uploads.accept(self.registry, Access(pattern=pattern), upload)
        else:
            upload = bundle_uploads.ReleaseUpload(NAME, split_into_parts(NAME, members, 100), **fields)
            version, _ = bundle_uploads.accept(self.registry, Access(), upload)
        self._analyse()
        return version.version

    def push(self, content, origin=MAIN, policy=None, **fields):
        """Returns the recorded verdict, and keeps the label as `last`."""
        self.last = self.upload(content, origin, **fields)
        return self.gate(self.last, origin).judge(policy and self.policy(policy), 0, record=True)

    def accept(self, label, origin=None, lasting=True):
        return self.gate(label, origin).accept("Reviewed", [], lasting=lasting)

    def sweep(self):
        unattended.record_verdicts(self.registry)

    def delete(self, label):
        delete = edits.delete_version if self.kind == "model" else bundle_edits.delete_release
        delete(self.registry, Access(), NAME, label)

    def apply_retention(self):
        """Makes every version old, and returns the labels of those that keep their files."""
        versions = tables.versions.c
        with self.registry.database.write() as connection:
            aged = sa.update(tables.versions).where(versions.files_since.is_not(None))
            connection.execute(aged.values(files_since=datetime(2000, 1, 1, tzinfo=UTC)))
        while files.drop_old_files(self.registry):
            pass
        with self.registry.database.read() as connection:
            return set(connection.scalars(sa.select(versions.label).where(versions.files_since.is_not(None))))

    def _analyse(self):
        while claim := queue.claim_next(self.registry, ["analyses"]):
            self._do(claim)

    def _do(self, claim):
        kind = KINDS[claim.job.kind]
        result = kind.prepare(Context(self.registry, claim, Path(tempfile.mkdtemp(dir=self.folder))))()
        queue.finish(self.registry, claim, lambda each: kind.store(self.registry, each, claim, result), None)
