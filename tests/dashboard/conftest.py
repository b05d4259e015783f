import pytest

from tests.dashboard.samples import POLICY, classifier
from tests.support.browser import chromium, visit
from tests.support.stack import Stack, ok


@pytest.fixture(scope="package")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("dashboard")) as running:
        yield running


@pytest.fixture(scope="package")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, stack):
    with visit(browser, stack.url) as opened:
        yield opened


@pytest.fixture(scope="package")
def gated(stack):
    """The model "gated", whose second version failed its build."""
    stack.upload("gated", classifier(), branch="main", commit="9fceb02d0ae5")
    stack.upload("gated", classifier(hidden=128, output="scores", odd=True), branch="wider")
    ok(stack.request("POST", "/models/gated/versions/2/check?record=true", data=POLICY), 200)
