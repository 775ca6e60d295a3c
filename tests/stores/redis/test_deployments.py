"""Redis as it is deployed: TLS, ACL users, sockets, databases and passwords."""

import asyncio
import re
from urllib.parse import quote

import pytest
import trustme
from redis import asyncio as redis_asyncio

from asyncqueue import (
    ConfigurationError,
    Cron,
    Limit,
    Requeue,
    StoreAccessDenied,
    Worker,
    current_job,
)
from asyncqueue.stores.redis import scripts
from tests.support import Port, Proxy, RedisCluster, RedisSentinel, RedisServer, eventually
from tests.support.faults import TARGET, echo, wakes_promptly
from tests.support.jobs import Gate, counts, drain, reaches
from tests.support.programs import ROOT

PASSWORD = "p@ss:w/o?r#d %41&é"


async def works(app):
    echo(app)
    async with Worker(app):
        await wakes_promptly(app)


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A server that demands a client certificate, and the options that satisfy it."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    ca, pem = folder / "ca.pem", folder / "both.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    files = {"tls_ca_cert_file": ca, "tls_cert_file": pem, "tls_key_file": pem}
    with Port() as port, RedisServer(tls_port=port.number, **files):
        yield port.number, {"ssl_ca_certs": str(ca), "ssl_certfile": str(pem)}


def tls_url(port, options, host="127.0.0.1"):
    return f"rediss://{host}:{port}?" + "&".join(f"{k}={v}" for k, v in options.items())


async def test_tls_by_url_and_by_client(tls, connect):
    port, options = tls
    await works(connect(tls_url(port, options)))
    await works(connect(redis_asyncio.Redis(host="127.0.0.1", port=port, ssl=True, **options)))


async def test_a_certificate_is_checked_unless_the_url_says_not_to(tls, connect):
    port, options = tls
    untrusting = {"ssl_certfile": options["ssl_certfile"]}
    for url in [tls_url(port, untrusting), tls_url(port, options, host="localhost")]:
        with pytest.raises(StoreAccessDenied, match="isn't trusted, or is for another name"):
            await connect(url).enqueue("echo")

    lax = tls_url(port, {**untrusting, "ssl_cert_reqs": "none"})
    assert (await connect(lax).enqueue("echo")).created


async def test_a_silent_tls_connection_is_closed_at_once(tls, connect):
    port, options = tls
    with Proxy(port) as proxy:
        async with connect(tls_url(proxy.port, options)) as app:
            await app.enqueue("echo")
            proxy.black_hole()
        await eventually(lambda: proxy.connections, 0, timeout=10)


def documented_rights():
    page = (ROOT / "docs" / "redis.md").read_text()
    return re.search(r"^ACL SETUSER (.*?)^```", page, re.MULTILINE | re.DOTALL)[1].split()


def documented_extra(purpose):
    page = (ROOT / "docs" / "redis.md").read_text()
    row = re.search(rf"^\| `(\+.*)` \| {purpose}", page, re.MULTILINE)
    return row[1].replace("\\|", "|").split()


async def use_everything(app):
    gate, queue = Gate(app), app.queue(limit=Limit(rate="1000/s"), group_limit=Limit(concurrency=1))

    @app.task(retry=Requeue(attempts=2, offset=1), keep=0)
    async def flaky(load: str) -> str:
        await current_job().progress(0.5)
        raise ConnectionError

    echo(app, keep=60)
    async with Worker(app, lease=0.5, grace=0):
        await wakes_promptly(app)
        running = await gate.task.options(group="g").enqueue()
        await gate.task.options(group="g").enqueue()
        await reaches(await flaky.options(delay=0.3).enqueue("x" * 5000), "failed")
        await app.schedule("tick", Cron("0 0 1 1 *"), app.call("echo"))
        await queue.set_limits(group_limit=Limit(concurrency=2))
        await gate.holds(1)
        await running.cancel()
        await queue.pause()
        assert {finding.level for finding in await app.diagnose()} <= {"ok", "warning"}
        assert await app.workers()
    for reverse in (False, True):
        assert [info async for info in queue.jobs(reverse=reverse)]
    assert await queue.retry_failed() == await queue.purge("cancelled") == 1
    assert await queue.history()
    assert await app.schedules()
    assert await app.unschedule("tick")
    await app.prune()
    await app.migrate()


async def test_the_documented_rights_are_enough_and_each_is_used(redis, connect, logs):
    name, *rules = documented_rights()
    password = next(rule[1:] for rule in rules if rule.startswith(">"))
    redis.command("ACL", "SETUSER", name, *rules)

    await use_everything(connect(f"redis://{name}:{password}@{redis.address}", prefix="asyncqueue"))

    with redis.client() as client:
        refused = {entry["object"] for entry in client.acl_log(100)}
    # Where they may, redis-py tells the server its version, and `diagnose` reads appendfsync.
    assert refused <= {"client|setinfo", "config|get"}
    assert logs("rights") == logs("denied") == []
    used = {name.removeprefix("cmdstat_") for name in redis.info("commandstats")}
    scripted = {command.lower() for command in scripts.key_commands()}
    granted = {rule[1:] for rule in rules if rule.startswith("+")}
    assert granted - used - scripted <= {"ping"}  # sent only after two quiet seconds


@pytest.mark.slow
async def test_the_documented_rights_for_sentinel_are_enough(connect, logs):
    _, *rules = documented_rights()
    for purpose in ["A database", "`replicas", "`client_name"]:
        rules += documented_extra(purpose)
    with RedisSentinel(sentinels=1) as group:
        (sentinel,) = group.sentinels
        watching = documented_extra("The user on the sentinels")
        sentinel.command("ACL", "SETUSER", "watcher", "on", ">other", *watching)
        group.primary.command("ACL", "SETUSER", "app", *rules)
        url = (
            f"redis+sentinel://app:change-me@{sentinel.address}/{group.service}/3"
            "?client_name=billing&sentinel_username=watcher&sentinel_password=other"
        )

        await works(connect(url, prefix="asyncqueue", replicas=1))

        assert set(group.primary.info("keyspace")) == {"db3"}
    assert logs("rights") == []


@pytest.mark.slow
async def test_the_documented_rights_for_a_cluster_are_enough(connect, logs):
    _, *rules = documented_rights()
    with RedisCluster() as cluster:
        for node in cluster.nodes:
            node.command("ACL", "SETUSER", "app", *rules, *documented_extra("Cluster"))
        await works(connect(cluster.url.replace("//", "//app:change-me@"), prefix="asyncqueue"))
    assert logs("rights") == []


async def test_a_missing_right_is_named_before_anything_is_written(redis, connect):
    redis.command("ACL", "SETUSER", "app", "on", ">secret", "~*", "&*", "+@all", "-zadd")

    with pytest.raises(StoreAccessDenied, match="may not run ZADD"):
        await connect(f"redis://app:secret@{redis.address}").enqueue("echo")

    assert redis.command("DBSIZE") == 0


async def test_a_unix_socket_by_url_and_by_client(redis, connect):
    await works(connect(f"{redis.unix_url}?db=2"))
    await works(connect(redis_asyncio.Redis(unix_socket_path=str(redis.socket), db=3)))
    assert set(redis.info("keyspace")) == {"db2", "db3"}


async def test_databases_and_prefixes_keep_apps_apart(redis, connect):
    client = redis_asyncio.Redis(host=redis.host, port=redis.port, db=5, decode_responses=True)
    apps = [
        connect(redis.url, prefix="a"),
        connect(redis.url, prefix="a:b"),
        connect(f"redis://{redis.address}/4", prefix="a"),
        connect(client, prefix="a"),
    ]
    runs = [echo(app)[1] for app in apps]
    for value, app in enumerate(apps):
        assert (await app.enqueue("echo", {"value": value}, id="same")).created

    await asyncio.gather(*map(drain, apps))

    assert runs == [[(value, 1)] for value in range(4)]
    assert set(redis.info("keyspace")) == {"db0", "db4", "db5"}
    with pytest.raises(ConfigurationError, match="no database with the URL's number"):
        await connect(f"redis://{redis.address}/99").enqueue("echo")


async def test_passwords_may_hold_any_character(connect):
    with RedisServer(requirepass=PASSWORD) as redis:
        redis.command("ACL", "SETUSER", "a@b", "on", ">un/quo@ted?#", "~*", "&*", "+@all")
        client = redis_asyncio.Redis(host=redis.host, port=redis.port, password=PASSWORD)
        for target in [
            redis.url,
            redis.unix_url,
            f"redis://{redis.address}?password={quote(PASSWORD, safe='')}",
            f"redis://a%40b:un/quo@ted?#@{redis.address}/0",
            client,
        ]:
            assert (await connect(target).enqueue("echo")).created
        assert await connect(redis.url).queue().counts() == counts(waiting=5)


@pytest.mark.parametrize("credentials", ["", ":hunter2@", "nobody:hunter2@"])
async def test_wrong_credentials_are_refused_at_once(connect, credentials):
    with RedisServer(requirepass="right") as redis:
        app = connect(f"redis://{credentials}{redis.address}", store_timeout=3600)
        task, _ = echo(app)
        for action in [task.enqueue, Worker(app).start]:
            with pytest.raises(StoreAccessDenied, match="check the user and password") as refusal:
                await action()
            assert "hunter2" not in str(refusal.value)


@pytest.mark.slow
async def test_wrong_credentials_end_a_worker_process_with_one_clear_line(spawn_worker):
    with RedisServer(requirepass="right") as redis:
        worker = spawn_worker(TARGET, url=f"redis://:hunter2@{redis.address}")
        assert await worker.wait() == 1
    assert "refused the credentials" in worker.output.splitlines()[-1]
    assert "Traceback" not in worker.output
    assert "hunter2" not in worker.output


async def test_a_running_worker_outlasts_a_spell_of_refused_credentials(connect, logs):
    with RedisServer() as redis:
        redis.command("ACL", "SETUSER", "app", "on", ">secret", "~*", "&*", "+@all")
        app = connect(f"redis://app:secret@{redis.address}")
        echo(app)
        async with Worker(app, lease=0.5):
            redis.command("ACL", "SETUSER", "app", "off")
            redis.command("CLIENT", "KILL", "USER", "app")
            await eventually(lambda: logs("store unavailable"))
            redis.command("ACL", "SETUSER", "app", "on")
            await wakes_promptly(app)


@pytest.mark.slow
async def test_no_fault_puts_a_password_or_a_payload_in_the_logs(connect, spawn_worker):
    with RedisServer(requirepass="hunter2") as redis, Proxy(redis) as proxy:
        app = connect(redis.url)
        worker = spawn_worker(TARGET, "--log-level=debug", "--lease=1", "--grace=1", url=proxy.url)
        for task, arguments in [("block", {"seconds": 1}), ("refuse", {}), ("unheard of", {})]:
            await app.enqueue(task, {"secret": "confidential", **arguments})
        await worker.logged("event loop blocked")
        await worker.logged("job failed", task="refuse")
        await worker.logged(task="unheard of")

        echoed = b"-ERR unknown command 'AUTH', with args beginning with: 'hunter2'\r\n"
        rule = proxy.answer(b"AUTH", echoed, times=1000)
        proxy.cut()
        await eventually(lambda: rule.hits >= 6)  # by now each kind of connection has met it
        await worker.logged("store unavailable")
        assert await worker.stop() == 0

    assert proxy.address in worker.output
    assert "hunter2" not in worker.output
    assert "confidential" not in worker.output
