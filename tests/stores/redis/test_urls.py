"""Reading Redis URLs. Nothing here connects."""

from urllib.parse import quote

import pytest
import redis
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncqueue import ConfigurationError
from asyncqueue.stores.redis.connection.endpoint import from_client, from_url


@pytest.mark.parametrize(
    ("url", "description"),
    [
        ("redis://", "redis://localhost:6379/0"),
        ("valkey://cache/1", "redis://cache:6379/1"),
        ("valkeys+cluster://cache", "rediss+cluster://cache:6379"),
        (" REDIS://u:hunter2@cache/3/ ", "redis://cache:6379/3"),
        ("rediss://[::1]:7000?db=2&password=hunter2", "rediss://[::1]:7000/2"),
        ("redis://cache?decode_responses=True&socket_timeout=.5", "redis://cache:6379/0"),
        ("unix://:hunter2@/run/my%20redis.sock?db=1", "unix:///run/my redis.sock?db=1"),
        ("unix:///run/redis@6379.sock", "unix:///run/redis@6379.sock?db=0"),
        ("redis+sentinel://:hunter2@a,b:1/jobs/2", "redis+sentinel://a:26379,b:1/jobs/2"),
        ("rediss+cluster://u:hunter2@a,b:7001", "rediss+cluster://a:6379,b:7001"),
        ("redis://:12/hunter2@cache", "redis://cache:6379/0"),
        ("redis://u:hunter2@x/y@cache", "redis://cache:6379/0"),
    ],
)
def test_a_url_is_described_without_its_secrets(url, description):
    endpoint = from_url(url)
    assert endpoint.description == description
    assert "hunter2" not in repr(endpoint)


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("redis://:hunter2@host:port", "host or port is malformed"),
        ("redis://:hunter2@host:99999", "host or port is malformed"),
        ("redis://user:hunter2", "host or port is malformed"),
        ("redis://:hunter2@host/first", "database must be a number"),
        ("redis://:hunter2@a,b", "several hosts need"),
        ("redis://:hunter2@host?socket_timeout=0", "positive number"),
        ("redis://:hunter2@host?sokcet_timeout=1", "unknown option 'sokcet_timeout'"),
        ("redis://:hunter2@host?ssl_ca_certs=ca.pem", "needs the scheme rediss://"),
        ("rediss://:hunter2@host?ssl_ca_certs=/no/such.pem", "ssl_ca_certs names a file"),
        ("redis+ring://:hunter2@host", "its scheme should be"),
        ("redis+sentinel://:hunter2@host", "name the service"),
        ("redis+cluster://:hunter2@host/1", "on a cluster, 0"),
        ("unix://:hunter2@redis.sock", "must be absolute"),
    ],
)
def test_a_malformed_url_gets_one_line_without_its_secrets(url, advice):
    with pytest.raises(ConfigurationError, match=advice) as refusal:
        from_url(url)
    assert "hunter2" not in str(refusal.value)
    assert "\n" not in str(refusal.value)


@settings(derandomize=True, deadline=None)
@given(st.text(min_size=1), st.text(min_size=1))
def test_any_quoted_credentials_come_back_exactly(user, password):
    found = from_url(f"redis://{quote(user, safe='')}:{quote(password, safe='')}@host/1")
    assert found.dialer.settings == {"username": user, "password": password, "db": 1}


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(["redis", "unix", "rediss+sentinel"]), st.text("a1²:@/?&=%,[]#. \0"))
def test_any_text_is_read_or_refused_clearly(scheme, rest):
    try:
        assert from_url(f"{scheme}://{rest}").description.startswith(scheme)
    except ConfigurationError as error:
        assert str(error).startswith("cannot use the Redis URL")


def test_a_synchronous_client_is_refused_by_name():
    with pytest.raises(ConfigurationError, match=r"redis\.asyncio client, not a redis\.client"):
        from_client(redis.Redis(unix_socket_path="unused"))
