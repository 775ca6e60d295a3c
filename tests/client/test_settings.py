"""Which of the code and the environment says where jobs are kept."""

import pytest

from asyncqueue import App, ConfigurationError


async def test_the_prefix_comes_from_the_environment_unless_the_code_gives_one(
    tmp_path, monkeypatch
):
    url = f"sqlite:///{tmp_path}/jobs.db"
    silent, explicit = App(url), App(url, prefix="asyncqueue")
    monkeypatch.setenv("ASYNCQUEUE_PREFIX", " shop\r")
    async with silent, explicit, App(url, prefix="shop") as shop:
        await silent.enqueue("task")
        assert [(await app.queue().counts())["waiting"] for app in (shop, explicit)] == [1, 0]


async def test_a_bad_prefix_in_the_environment_is_refused_by_the_variables_name(monkeypatch):
    monkeypatch.setenv("ASYNCQUEUE_PREFIX", "my shop")
    with pytest.raises(ConfigurationError, match="ASYNCQUEUE_PREFIX must be"):
        await App("memory://").enqueue("task")
