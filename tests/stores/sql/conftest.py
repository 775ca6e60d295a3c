import pytest

from tests.stores.sql.helpers import Admin


@pytest.fixture
def admin(request, store_kind, store_url):
    server = None if store_kind == "sqlite" else request.getfixturevalue(f"{store_kind}_server")
    return Admin(store_kind, store_url, server)
