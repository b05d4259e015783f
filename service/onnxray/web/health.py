"""/healthz says that the process answers; /readyz that what it depends on does too."""

import logging
from collections.abc import Callable

from flask import Blueprint, Flask, Response, jsonify

from onnxray.broker.connection import BrokerError
from onnxray.db.engine import OUTAGES, describe_outage
from onnxray.db.migrate import SchemaError, check_schema
from onnxray.storage import StorageError
from onnxray.web.context import current_registry
from onnxray.web.guard import public

blueprint = Blueprint("health", __name__)

_log = logging.getLogger(__name__)


def register(app: Flask) -> None:
    app.register_blueprint(blueprint)


@blueprint.get("/healthz")
@public
def healthz() -> Response:
    return jsonify({"status": "ok"})


@blueprint.get("/readyz")
@public
def readyz() -> tuple[Response, int]:
    registry = current_registry()
    checks = {
        "database": _state(lambda: check_schema(registry.database)),
        "storage": _state(registry.storage.check),
        "broker": _state(lambda: registry.broker.waiting("analyses")),
    }
    ready = set(checks.values()) == {"ok"}
    return jsonify({"status": "ok" if ready else "failing", "checks": checks}), 200 if ready else 503


def _state(check: Callable[[], object]) -> str:
    try:
        check()
    except (BrokerError, SchemaError, StorageError, *OUTAGES) as error:
        # Anyone may ask, so the cause stays in the log.
        _log.warning("Not ready: %s", describe_outage(error))
        return "failing"
    return "ok"
