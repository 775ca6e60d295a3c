"""What a URL asks of TLS is done, or refused. `scripts/test-matrix` runs these on MySQL too."""

import os
import ssl
import subprocess

import pytest

from asyncqueue import ConfigurationError, StoreAccessDenied
from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.sql.engines.mysql_options import Tls, tls_context, tls_mode, word
from asyncqueue.stores.sql.engines.urls import Url
from tests.stores.sql.helpers import opened
from tests.support import MariaDB, Postgres

ON_MYSQL = "ASYNCQUEUE_TEST_MYSQL_SERVER" in os.environ


def given(query):
    return {
        word(name): value for name, value in Url.parse("mysql", f"db/x?{query}").options.items()
    }


@pytest.mark.parametrize(
    ("query", "mode"),
    [
        ("", Tls.PREFERRED),
        ("requireSSL=FALSE&ssl_disabled=false&ssl_verify_cert=false", Tls.PREFERRED),
        ("useSSL=False", Tls.DISABLED),
        ("ssl_disabled=true", Tls.DISABLED),
        ("unix_socket=/run/mysql.sock", Tls.DISABLED),
        ("unix_socket=/run/mysql.sock&requireSSL=true", Tls.REQUIRED),
        ("ssl-mode=disabled", Tls.DISABLED),
        ("ssl-mode=PREFERRED", Tls.PREFERRED),
        ("tls=preferred", Tls.PREFERRED),
        ("requireSSL=true", Tls.REQUIRED),
        ("requireSSL=TRUE&sslMode=PREFERRED", Tls.REQUIRED),
        ("ssl=True&ssl-mode=REQUIRED", Tls.REQUIRED),
        ("tls=skip-verify", Tls.REQUIRED),
        ("verifyServerCertificate=True", Tls.VERIFY_CA),
        ("ssl-mode=PREFERRED&ssl_ca=ca.pem", Tls.VERIFY_CA),
        ("ssl-mode=VERIFY_CA&ssl_verify_cert=1", Tls.VERIFY_CA),
        ("ssl-mode=REQUIRED&ssl_verify_identity=yes", Tls.VERIFY_IDENTITY),
        ("ssl_check_hostname=On", Tls.VERIFY_IDENTITY),
        ("ssl_capath=/etc/ssl/certs", Tls.VERIFY_IDENTITY),
        ("serverSslCert=ca.pem", Tls.VERIFY_IDENTITY),
        ("useSSL=TRUE", Tls.VERIFY_IDENTITY),
    ],
)
def test_a_mysql_url_gets_the_most_that_any_option_asks_for(query, mode):
    assert tls_mode(given(query)) is mode


def test_a_mysql_url_may_rule_out_older_tls():
    context = tls_context(given("tls-version=TLSv1.3"), Tls.REQUIRED)
    assert context.minimum_version is ssl.TLSVersion.TLSv1_3


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("mysql://db/x?ssl-mode=DISABLED&requireSSL=true", "remove one"),
        ("mysql://db/x?trustCertificateKeyStoreUrl=file:a.jks", "can't give"),
        ("mysql://db/x?sslidentity=client.p12", "can't give"),
        ("mysql://db/x?ssl_cipher=nonsense", "no cipher"),
        ("postgresql://db/x?sslmode=disable&ssl=TRUE", "remove one"),
        ("mysql://db/x?read_default_file=my.cnf", "can't honour"),
        ("mysql://db/x?port=3307", "can't honour"),
        ("postgresql://db/x?port=5433", "one place"),
        ("postgresql://db/x?host=/run/postgresql", "one place"),
        ("postgresql://db/x?sslmode=require&sslmode=disable", "twice"),
        ("postgresql://db/x?synchronous_commit=sometimes", "must be one of"),
        ("postgresql://db/x?service=nowhere", "service nowhere"),
        ("postgresql://db/x?schema=a,b", "one name"),
    ],
)
def test_what_cannot_be_honoured_is_refused(url, problem):
    with pytest.raises(ConfigurationError, match=problem):
        load_backend(url, StoreOptions())


@pytest.fixture(params=["url", "environment", "service file"])
def url_with_option(request, monkeypatch, tmp_path):
    def give(url, option):
        name, _, value = option.partition("=")
        if request.param == "url":
            return f"{url}?{option}"
        if request.param == "environment":
            monkeypatch.setenv("PG" + name.replace("_", "").upper(), value)
        else:
            (tmp_path / "services").write_text(f"[shop]\n{option}\n")
            monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
            monkeypatch.setenv("PGSERVICE", "shop")
        return url

    return give


@pytest.mark.parametrize(
    "option",
    [
        *("channel_binding=require", "gssencmode=require", "require_auth=scram-sha-256"),
        *("requirepeer=postgres", "hostaddr=127.0.0.1", "sslcrldir=lists", "sslcertmode=require"),
    ],
)
def test_what_asyncpg_cannot_do_is_refused_wherever_it_is_asked(url_with_option, option):
    with pytest.raises(ConfigurationError, match="asyncpg can't do; remove it, and"):
        load_backend(url_with_option("postgresql://db/x", option), StoreOptions())


def test_a_search_path_from_the_environment_needs_a_schema(monkeypatch):
    monkeypatch.setenv("PGOPTIONS", "-c search_path=mine")
    assert load_backend("postgresql://db/x?schema=public", StoreOptions())
    with pytest.raises(ConfigurationError, match="schema=public"):
        load_backend("postgresql://db/x", StoreOptions())


@pytest.mark.parametrize("option", ["sslmode=REQUIRE", "requiressl=1", "sslrootcert=system"])
async def test_postgresql_without_tls_is_refused_if_tls_is_asked_for(
    postgres_server, url_with_option, option
):
    async with opened(url_with_option(postgres_server.url, option)) as store:
        with pytest.raises(ConfigurationError, match="the server has none"):
            await store.queues()


def make_certificates(folder):
    """As people make them, without the extensions that Python demands by default from 3.13."""

    def openssl(command):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)

    key = "-newkey rsa:2048 -nodes"
    (folder / "names").write_text("subjectAltName=IP:127.0.0.1")
    for name in ("ours", "foreign"):
        openssl(f"req -x509 {key} -subj /CN={name} -keyout {name}.key -out {name}.pem")
    openssl(f"req {key} -subj /CN=server -keyout server.key -out server.csr")
    openssl("x509 -req -in server.csr -CA ours.pem -CAkey ours.key -extfile names -out server.pem")
    os.chown(folder / "server.key", folder.stat().st_uid, folder.stat().st_gid)


async def fetch(url, sql):
    async with opened(url) as store:
        return await store.run(lambda db: db.fetch(sql))


@pytest.mark.slow
async def test_postgresql_with_a_home_made_authority(monkeypatch):
    server = Postgres(ssl="on")
    folder = server.folder
    make_certificates(folder)
    server.settings |= {
        "ssl_cert_file": folder / "server.pem",
        "ssl_key_file": folder / "server.key",
    }
    encrypted = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    with server:
        verifying = f"{server.url}?sslmode=verify-full&sslrootcert="
        with pytest.raises(ConfigurationError, match="unable to get local issuer"):
            await fetch(f"{verifying}{folder}/foreign.pem", encrypted)
        monkeypatch.setenv("SSL_CERT_FILE", f"{folder}/ours.pem")
        for url in (f"{verifying}{folder}/ours.pem", f"{verifying}system"):
            assert (await fetch(url, encrypted))[0][0]
        with pytest.raises(ConfigurationError, match="unable to get local issuer"):
            await fetch(f"{server.url}?sslrootcert={folder}/foreign.pem", encrypted)
        for query in ("", "?ssl=True"):
            assert (await fetch(server.url + query, encrypted))[0][0]


@pytest.mark.slow
async def test_mysql_with_a_home_made_authority():
    server = MariaDB()
    folder = server.folder
    make_certificates(folder)
    server.options |= {"ssl_cert": folder / "server.pem", "ssl_key": folder / "server.key"}
    cipher = "SHOW SESSION STATUS LIKE 'Ssl_cipher'"
    with server:
        ours = f"ssl_ca={folder}/ours.pem"
        for query in ("", "requireSSL=True", ours):
            assert (await fetch(f"{server.url}?{query}", cipher))[0][1], query
        with pytest.raises(ConfigurationError, match=r"unable to get local issuer.*ssl_ca="):
            await fetch(f"{server.url}?ssl_ca={folder}/foreign.pem", cipher)
        by_name = server.url.replace("127.0.0.1", "localhost")
        with pytest.raises(ConfigurationError, match=r"mismatch.*VERIFY_CA"):
            await fetch(f"{by_name}?{ours}", cipher)
        assert (await fetch(f"{by_name}?{ours}&ssl-mode=VERIFY_CA", cipher))[0][1]


@pytest.mark.slow
@pytest.mark.skipif(not ON_MYSQL, reason="MariaDB makes no authority of its own")
async def test_mysql_with_the_authority_that_it_made_itself():
    with MariaDB() as server:
        url = f"{server.url}?ssl-mode=VERIFY_CA&ssl_ca={server.folder}/data/ca.pem"
        assert (await fetch(url, "SHOW SESSION STATUS LIKE 'Ssl_cipher'"))[0][1]


@pytest.mark.slow
async def test_mysql_without_tls_takes_a_password_that_it_has_not_cached():
    with MariaDB(**({"tls_version": ""} if ON_MYSQL else {"ssl": "OFF"})) as server:
        server.sql("CREATE USER app@localhost IDENTIFIED BY 'secret'")
        server.sql("GRANT ALL ON jobs.* TO app@localhost")
        url = server.url.replace("root@", "app:secret@")
        for query in ("", "ssl-mode=PREFERRED", "ssl-mode=DISABLED&allowPublicKeyRetrieval=TRUE"):
            server.sql("FLUSH PRIVILEGES")  # which empties MySQL's cache, as a restart does
            assert await fetch(f"{url}?{query}", "SELECT 1")
        with pytest.raises(ConfigurationError, match="the server has none"):
            await fetch(f"{url}?ssl-mode=REQUIRED", "SELECT 1")
        with pytest.raises(StoreAccessDenied, match="Access denied"):
            await fetch(url.replace("secret", "wrong"), "SELECT 1")
        if ON_MYSQL:
            server.sql("FLUSH PRIVILEGES")
            with pytest.raises(StoreAccessDenied, match="allowPublicKeyRetrieval=true"):
                await fetch(f"{url}?ssl-mode=DISABLED", "SELECT 1")
