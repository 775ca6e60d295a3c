"""Running SQL servers for large tables, with their versions noted in the run."""

from contextlib import contextmanager

from tests.support import MariaDB, Postgres


@contextmanager
def postgres(run):
    with Postgres() as server:
        run.note_server("PostgreSQL", server.sql("SHOW server_version")[0][0].split()[0])
        yield server


@contextmanager
def mariadb(run):
    with MariaDB(innodb_buffer_pool_size="1G", innodb_log_file_size="256M") as server:
        run.note_server("MariaDB", server.sql("SELECT VERSION()")[0][0].partition("-")[0])
        yield server
