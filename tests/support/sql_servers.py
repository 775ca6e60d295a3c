"""PostgreSQL, PgBouncer, and MariaDB or MySQL."""

import shutil
import signal
import socket
import subprocess
import uuid

import psycopg
import pymysql

from tests.support.programs import find_program
from tests.support.servers import HOST, Server


class _Database(Server):
    scheme: str
    user: str
    database: str

    @property
    def url(self):
        return self.url_for(self.database)

    def url_for(self, database):
        return f"{self.scheme}://{self.user}@{self.address}/{database}"

    def create_database(self, name=None):
        """Make an empty database, and return its URL."""
        name = name or f"db{uuid.uuid4().hex[:12]}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url_for(name)

    def sql(self, statement, parameters=None, *, database=None):
        """Run one statement as the administrator, and return its rows."""
        with self.connect(database) as connection, connection.cursor() as cursor:
            cursor.execute(statement, parameters)
            return list(cursor.fetchall()) if cursor.description else []


class _SpeaksPostgres(_Database):
    scheme, user, database = "postgresql", "postgres", "postgres"
    refuses_root = True

    def connect(self, database=None):
        """A psycopg connection in autocommit mode."""
        url = self.url_for(database or self.database)
        return psycopg.connect(url, autocommit=True, connect_timeout=10, gssencmode="disable")

    def _probe(self):
        self.sql("SELECT 1")


class Postgres(_SpeaksPostgres):
    """`Postgres(max_connections=20)`: keywords are settings. Every local user is trusted.

    It doesn't sync to disk unless given `fsync="on"`; only a crash of the machine would tell.
    """

    stop_signal = signal.SIGINT
    # An immediate shutdown: recovery runs as after a crash, but no shared memory is left behind.
    kill_signal = signal.SIGQUIT

    def __init__(self, **settings):
        super().__init__()
        self.settings = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": self.folder,
            "fsync": "off",
            "max_connections": 300,
            **settings,
        }

    def _prepare(self):
        program = find_program("postgres").resolve()
        data = self.folder / "data"
        if not data.exists():
            self._run(
                program.with_name("initdb"),
                *("-D", data, "-U", self.user, "-A", "trust", "-E", "UTF8"),
                *("--no-locale", "--no-sync"),
            )
        return [program, "-D", data, *(f"--{k}={v}" for k, v in self.settings.items())]


class PgBouncer(_SpeaksPostgres):
    """A pooler in front of every database of a running `Postgres`, in transaction mode."""

    kill_signal = stop_signal = signal.SIGKILL

    def __init__(self, postgres, **settings):
        super().__init__()
        self.postgres = postgres
        self.settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": self.folder,
            "auth_type": "trust",
            "auth_file": self.folder / "users.txt",
            "pool_mode": "transaction",
            **settings,
        }

    def _prepare(self):
        (self.folder / "users.txt").write_text(f'"{self.user}" ""\n')
        lines = ["[databases]", f"* = host={HOST} port={self.postgres.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in self.settings.items()]
        path = self.folder / "pgbouncer.ini"
        path.write_text("\n".join([*lines, ""]))
        return [find_program("pgbouncer"), path]


class MariaDB(_Database):
    """MariaDB, or the MySQL whose `mysqld` ASYNCQUEUE_TEST_MYSQL_SERVER names.

    Keywords are server options. Commits are written but not synced to disk, unless it is given
    `innodb_flush_log_at_trx_commit=1`; only a crash of the machine would tell.
    """

    scheme, user, database = "mysql", "root", "jobs"

    def __init__(self, **options):
        super().__init__()
        self.socket = self.folder / "mysql.sock"
        self.options = {
            "bind_address": HOST,
            "port": self.port,
            "socket": self.socket,
            "pid_file": self.folder / "mysql.pid",
            "max_connections": 300,
            "innodb_flush_log_at_trx_commit": 2,
            **options,
        }

    def connect(self, database=None):
        """A PyMySQL connection in autocommit mode."""
        return self._connect(database=database or self.database, autocommit=True)

    def _connect(self, **options):
        return pymysql.connect(unix_socket=str(self.socket), user=self.user, **options)

    def _prepare(self):
        program = find_program("mariadb")
        mariadb = b"mariadb" in subprocess.check_output([program, "--version"]).lower()
        data = self.folder / "data"
        common = ["--no-defaults", f"--datadir={data}", f"--tmpdir={self.folder}"]
        if self.folder.stat().st_uid == 0:
            common.append("--user=root")
        if mariadb:
            common.append("--innodb-log-file-size=32M")
            if not data.exists():
                home = program.parent.parent
                installer = shutil.which("mariadb-install-db", path=f"{home}/bin:{home}/scripts")
                self._run(
                    installer, *common, "--auth-root-authentication-method=normal", "--skip-test-db"
                )
        else:
            common += ["--mysqlx=OFF", "--skip-log-bin"]
            if not data.exists():
                self._run(program, *common, "--initialize-insecure")
        options = [f"--{name.replace('_', '-')}={value}" for name, value in self.options.items()]
        return [program, *common, *options]

    def _probe(self):
        # PyMySQL leaks its socket when a connection is refused.
        with socket.socket(socket.AF_UNIX) as trial:
            trial.connect(str(self.socket))
        with self._connect() as connection, connection.cursor() as cursor:
            cursor.execute(f"CREATE DATABASE IF NOT EXISTS {self.database}")
