from tests.stores.sql.conftest import admin

__all__ = ["admin"]
