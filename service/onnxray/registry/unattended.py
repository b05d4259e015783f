"""Records the verdicts of uploads that came under a stored policy, with no build to ask for one."""

import time
from contextlib import suppress

import sqlalchemy as sa

from onnxray.registry.access import Access
from onnxray.registry.bundles.verdicts import ReleaseGate
from onnxray.registry.catalog import Catalog
from onnxray.registry.core import Registry
from onnxray.registry.errors import Refusal
from onnxray.registry.history.gate import awaiting_service
from onnxray.registry.versions.verdicts import VersionGate

_SECONDS = 2  # So that the sweeper's other chores do not wait for long.


def record_verdicts(registry: Registry) -> bool:
    """Records those whose evidence is there, and queues the evidence of the rest. True if time ran out."""
    deadline = time.monotonic() + _SECONDS
    catalog = Catalog(registry, Access(), waiter=lambda done, _: done())
    for gate in (VersionGate, ReleaseGate):
        history = gate.history
        query = awaiting_service(history).where(history.analysed).order_by(sa.func.random())
        with registry.database.read() as connection:
            awaiting = connection.execute(query).all()
        for build in awaiting:
            with suppress(Refusal):  # Its runs are pending, or it has just been deleted.
                gate(catalog, build.name, build.label, build_id=build.id).record_unattended(wait=0)
            if time.monotonic() > deadline:
                return True
    return False
