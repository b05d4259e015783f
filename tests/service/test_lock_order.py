"""On PostgreSQL, storing a fix takes its locks in the order in which a request does."""

import sqlalchemy as sa

from onnxray.registry import Access
from onnxray.registry.history.kinds import MODELS
from tests.service.rig import Rig
from tests.service.samples import dense
from tests.support.servers import eventually
from tests.support.stack import ok

WAITING = sa.text(
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
)


def test_a_fix_into_its_own_model_does_not_deadlock_with_an_alias_move(tmp_path, postgres):
    with Rig(tmp_path, database_url=postgres.new_database(), run="on") as rig:
        rig.upload("own", dense(), run="false")
        database = rig.registry.database

        def is_worker_waiting():
            with database.read() as connection:
                return connection.scalar(WAITING)

        (tmp_path / "hold-fixes").touch()
        ok(rig.request("POST", "/models/own/versions/1/fixes", json={"store_as": "own"}), 202)
        rig.held_child()
        with database.write() as moving:  # An alias move, paused between its two locks.
            model = MODELS.find_owner(moving, Access(), "own", lock=True)
            (tmp_path / "hold-fixes").unlink()
            eventually(is_worker_waiting)
            version = sa.select(MODELS.versions.c.id).where(MODELS.owner_id == model.id)
            assert moving.scalar(version.with_for_update(nowait=True))
        assert rig.get("/models/own/versions/1/fixes/latest", wait=120)["stored_as"].startswith("own@")
