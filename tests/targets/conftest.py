from functools import cache

import pytest

from scripts.ort_wheels import InstallError, Wheel


@pytest.fixture(scope="session")
def wheel():
    """Gives ONNX Runtime of a release, installing it under .tools/ the first time."""

    @cache
    def installed(release):
        try:
            return Wheel(release)
        except InstallError as error:
            pytest.skip(str(error))

    return installed
