from contextlib import ExitStack, contextmanager

import pytest

from tests.service.owners import KINDS, Owner
from tests.service.rig import Rig
from tests.support.servers import S3, Redis
from tests.support.stack import unique

WAYS = ("embedded", pytest.param("postgresql", marks=pytest.mark.long))


@pytest.fixture(scope="session")
def s3():
    with S3() as server:
        yield server


@contextmanager
def running(request, folder, **settings):
    """The service in the way that `request.param` names: on SQLite and a folder, or on PostgreSQL and Redis."""
    with ExitStack() as stack:
        if request.param == "postgresql":
            settings["database_url"] = request.getfixturevalue("postgres").new_database()
            settings["broker_url"] = stack.enter_context(Redis()).url
        yield stack.enter_context(Rig(folder, **settings))


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """Gives the one service for a way and settings. Starting one takes seconds, so it lasts to the end."""
    started = {}

    def service_for(request, **settings):
        key = (request.param, *sorted(settings.items()))
        if key not in started:
            folder = tmp_path_factory.mktemp("service")
            idling = running(request, folder, auth="tokens", sweep_seconds=20, **settings)
            started[key] = cleanup.enter_context(idling)
        return started[key]

    with ExitStack() as cleanup:
        yield service_for


@pytest.fixture(scope="module", params=WAYS)
def service(request, shared):
    """Shared, so a test uses model names of its own. It calls as an admin."""
    return shared(request, workers=2, web_processes=2)


@pytest.fixture(scope="module", params=WAYS)
def service_with_runs(request, shared):
    """Likewise, and it runs every upload."""
    return shared(request, run="on")


@pytest.fixture
def name():
    return unique()


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def owner(service, kind):
    """A new model, and then a new bundle."""
    return Owner(service, kind)
