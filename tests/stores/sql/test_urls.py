import os
import subprocess
import sys

import pytest
import trustme

from asyncqueue import ConfigurationError
from asyncqueue.stores import StoreOptions, load_backend
from tests.stores.sql.helpers import SERVERS, opened
from tests.support import MariaDB, Postgres


def load(url, **options):
    return load_backend(url, StoreOptions(**options))


@pytest.mark.stores(*SERVERS)
async def test_the_urls_that_people_already_have_work(admin, prefix):
    server = admin.server
    place = f"{server.user}@{server.address}/{server.database}"
    urls = {
        "postgres": [
            f"postgres://{place}",
            f"postgresql+asyncpg://{place}?ssl=disable&prepared_statement_cache_size=0",
            f"postgresql+psycopg://{place}?sslmode=prefer&connect_timeout=10&keepalives=1",
            f"postgresql://{place}?options=-c%20search_path%3Dpublic&application_name=mine",
            f"postgresql://{place}?sslsni=1&load_balance_hosts=random&fallback_application_name=x",
            f"postgresql://postgres@/postgres?host={server.folder}&port={server.port}",
            f"postgresql://postgres@{server.address},{server.address}/postgres",
        ],
        "mariadb": [
            f"mariadb://{place}",
            f"mysql+pymysql://{place}?charset=utf8mb4",
            f"MySQL+asyncmy://{place}?ssl-mode=DISABLED",
            f"mysql://root@/jobs?unix_socket={server.folder}/mysql.sock",
        ],
    }
    for url in urls[admin.kind]:
        async with opened(url, prefix=prefix) as store:
            assert await store.queues() == []


async def test_postgresqls_database_may_be_named_outside_the_path(postgres_server, monkeypatch):
    base, _, name = postgres_server.create_database().rpartition("/")

    async def database(url):
        async with opened(url) as store:
            return (await store.run(lambda db: db.fetch(db.dialect.whereabouts)))[0][0]

    assert await database(f"{base}?dbname={name}") == name
    monkeypatch.setenv("PGDATABASE", name)
    assert await database(base) == name


async def test_a_missing_tls_file_is_named(postgres_server):
    async with opened(f"{postgres_server.url}?sslmode=verify-full&sslrootcert=gone.pem") as store:
        with pytest.raises(ConfigurationError, match=r"gone\.pem"):
            await store.queues()


@pytest.mark.parametrize(
    ("url", "description"),
    [
        ("postgres://me:s3cret@db:5432/shop?sslmode=require", "postgres://me@db:5432/shop"),
        ("postgresql://me:s3cret@s3cret@db/shop", "postgresql://me@db/shop"),
        ("postgresql://db/shop?user=me&password=s3cret@s3cret", "postgresql://db/shop"),
        ("mysql+pymysql://me:s3cret@[::1]:3307/shop", "mysql://me@[::1]:3307/shop"),
        ("mssql+pyodbc://me:s3cret@db/shop?driver=FreeTDS", "mssql://me@db/shop"),
    ],
)
def test_a_description_holds_no_password(url, description):
    assert load(url).description == description


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("postgresql://me:s3cret/x@db/shop", "percent-encode"),
        ("postgresql://me:12/s3cret@db/shop", "percent-encode"),
        ("postgresql://me:12?s3cret@db/shop", "percent-encode"),
        ("mysql://me:s3cret#x@db/shop", "percent-encode"),
        ("mysql://me:s3cret@db:99999/shop", "host:port"),
        ("mysql://me:s3cret@db", "names no database"),
        ("mysql://me:s3cret@a,b/shop", "several hosts"),
        ("mysql://me:s3cret@db/shop?ssl-mode=sometimes", "ssl-mode must be"),
        ("mysql://me:s3cret@db/shop?ssl_ca=missing.pem", "TLS files"),
        ("postgresql://me:s3cret@db/shop?sslrootcert=system&sslmode=require", "verify-full"),
        ("sqlite://jobs.db", "three slashes"),
        ("sqlite://", "three slashes"),
        ("memory://name", "takes no name"),
    ],
)
def test_a_bad_url_is_refused_without_repeating_its_password(url, problem):
    with pytest.raises(ConfigurationError, match=problem) as error:
        load(url)
    assert "s3cret" not in str(error.value)


def test_waiting_for_replicas_is_refused():
    with pytest.raises(ConfigurationError, match="only on Redis"):
        load("postgresql://db/shop", replicas=1)


@pytest.mark.slow
def test_a_missing_driver_names_its_extra_and_sqlite_needs_none():
    script = """
import sys
sys.modules.update(asyncpg=None, asyncmy=None, aioodbc=None)
from asyncqueue import App, ConfigurationError
App("memory://").enqueue_sync("t")
for scheme in ("postgresql", "mysql", "mssql"):
    try:
        App(f"{scheme}://127.0.0.1/shop").enqueue_sync("t")
    except ConfigurationError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    for extra in ("postgres", "mysql", "mssql"):
        assert f"needs the '{extra}' extra" in output.stdout, output.stderr


@pytest.mark.slow
@pytest.mark.parametrize("launch", [Postgres, MariaDB])
async def test_tls_is_used_and_verified_as_the_url_says(launch, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ours.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "foreign.pem")
    certificate = authority.issue_cert("127.0.0.1")
    server = launch()
    pem, folder = server.folder / "server.pem", server.folder.stat()
    certificate.private_key_and_cert_chain_pem.write_to_path(pem)
    pem.chmod(0o600)
    os.chown(pem, folder.st_uid, folder.st_gid)
    if launch is Postgres:
        server.settings |= {"ssl": "on", "ssl_cert_file": pem, "ssl_key_file": pem}
        require, verify = "sslmode=require", "sslmode=verify-full&sslrootcert="
        system, others = "sslmode=verify-full&sslrootcert=system", ["ssl=require"]
        encrypted = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    else:
        server.options |= {"ssl_cert": pem, "ssl_key": pem}
        require, verify = "ssl-mode=REQUIRED", "ssl_ca="
        system, others = 'ssl={"rejectUnauthorized":true}', ["ssl=require", "sslaccept=strict"]
        encrypted = "SHOW SESSION STATUS LIKE 'Ssl_cipher'"
    with server:
        for query in (system, f"{verify}{tmp_path}/foreign.pem"):
            async with opened(f"{server.url}?{query}") as store:
                with pytest.raises(ConfigurationError, match="certificate verify failed"):
                    await store.queues()
        monkeypatch.setenv("SSL_CERT_FILE", f"{tmp_path}/ours.pem")
        queries = (require, f"{verify}{tmp_path}/ours.pem", system, *others)
        urls = [f"{server.url}?{query}" for query in queries]
        if launch is MariaDB:
            server.sql("CREATE USER secure@localhost REQUIRE SSL")
            server.sql("GRANT ALL ON jobs.* TO secure@localhost")
            urls.append(server.url.replace("root@", "secure@"))
        for url in urls:
            async with opened(url) as store:
                [row] = await store.run(lambda db: db.fetch(encrypted))
                assert row[-1], url
