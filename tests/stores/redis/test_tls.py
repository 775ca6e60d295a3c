"""Redis behind a home-made certificate authority, and a hosted one that tells less of itself."""

import subprocess

import pytest

from asyncqueue import App, StoreAccessDenied
from asyncqueue.stores.redis.connection import doctor
from tests.support import Port, RedisServer


def openssl(folder, command):
    subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)


async def test_an_authority_made_by_plain_openssl_is_accepted_and_still_verified(tmp_path):
    """Such certificates lack extensions that Python demands by default from 3.13."""
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    (tmp_path / "names").write_text("subjectAltName=IP:127.0.0.1")
    for name in ("ca", "other"):
        openssl(tmp_path, f"req -x509 {key} -subj /CN={name} -keyout {name}.key -out {name}.pem")
    openssl(tmp_path, f"req {key} -subj /CN=redis -keyout redis.key -out redis.csr")
    openssl(
        tmp_path, "x509 -req -in redis.csr -CA ca.pem -CAkey ca.key -extfile names -out redis.pem"
    )
    files = {"tls_cert_file": tmp_path / "redis.pem", "tls_key_file": tmp_path / "redis.key"}

    with Port() as port, RedisServer(tls_port=port.number, tls_auth_clients="no", **files):
        url = f"valkeys://127.0.0.1:{port.number}?ssl_ca_certs={tmp_path}"
        async with App(f"{url}/ca.pem") as app, App(f"{url}/other.pem") as untrusting:
            assert (await app.enqueue("echo")).created
            with pytest.raises(StoreAccessDenied, match="unable to get local issuer") as refusal:
                await untrusting.enqueue("echo")
    assert "add ?ssl_ca_certs" not in str(refusal.value)


async def test_what_a_server_leaves_out_of_info_is_not_assumed(redis_server):
    hidden = (b"maxmemory_policy", b"aof_enabled", b"redis_version", b"valkey_version")

    async def ask(command):
        with redis_server.client(decode_responses=False) as client:
            client.response_callbacks.clear()
            reply = client.execute_command(*command)
        if command != ("INFO",):
            return reply
        return b"\n".join(line for line in reply.splitlines() if not line.startswith(hidden))

    findings = await doctor.examine(ask, b"channel")
    assert {f.check for f in findings if f.level == "warning" and "report" in f.message} == {
        "version",
        "eviction",
        "persistence",
    }
