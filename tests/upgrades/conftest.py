import pytest

from tests.support import releases


@pytest.fixture(scope="session", params=releases.RELEASES)
def released(request, tmp_path_factory):
    """The environment of a process that runs a release's code."""
    return releases.unpack(request.param, tmp_path_factory.mktemp("release"))
