"""What happens when Django starts: each app's `tasks.py` is imported."""

from __future__ import annotations

from typing import Any

from django.apps import AppConfig
from django.apps import apps as global_apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router
from django.db.models.signals import post_migrate
from django.utils.module_loading import autodiscover_modules

from asyncqueue.api.app import state_of
from asyncqueue.client import blocking
from asyncqueue.django import project


class AsyncQueueConfig(AppConfig):
    name = "asyncqueue.django"
    label = "asyncqueue"
    verbose_name = "asyncqueue"

    def ready(self) -> None:
        project.import_hooks()
        autodiscover_modules("tasks")
        if alias := next(iter(project.backends()), None):
            from asyncqueue.django.framework import task_backends

            task_backends[alias].register_discovered()
        checks.register(check_store)
        post_migrate.connect(create_sqlite_tables)
        post_migrate.connect(create_permissions)


def create_permissions(using: str, apps: Any = global_apps, **_: Any) -> None:
    """The dashboard's permissions. Jobs have no model, so Django doesn't make them itself."""
    try:
        permission = apps.get_model("auth", "Permission")
        content_type = apps.get_model("contenttypes", "ContentType")
    except LookupError:  # not installed, or not migrated yet
        return
    if not router.allow_migrate_model(using, permission):
        return
    kind, _created = content_type.objects.using(using).get_or_create(
        app_label="asyncqueue", model="job"
    )
    for verb in ("view", "change"):
        permission.objects.using(using).get_or_create(
            content_type=kind,
            codename=f"{verb}_job",
            defaults={"name": f"Can {verb} jobs in the dashboard"},
        )


def create_sqlite_tables(using: str, **_: Any) -> None:
    """First use would create them. But if that is inside `atomic()`, which holds SQLite's one write
    lock, nothing else in the request can read the store until the commit."""
    database = connections[using]
    if using == project.store_database() and database.vendor == "sqlite":
        app = project.project_app()
        if not database.in_atomic_block and state_of(app).client.options.migrate:
            blocking.run(app.migrate())


def check_store(**_: Any) -> list[checks.CheckMessage]:
    alias = project.store_database()
    if alias is None:
        return []
    try:
        project.configured_url()
    except ImproperlyConfigured as error:
        return [checks.Error(str(error), id="asyncqueue.E001")]
    database = connections[alias]
    mode = database.settings_dict["OPTIONS"].get("transaction_mode") or "DEFERRED"
    if database.vendor != "sqlite" or mode.upper() != "DEFERRED":
        return []
    return [
        checks.Warning(
            "Workers write to this SQLite file too, so an atomic() block that reads before it "
            "writes can fail with 'database is locked'.",
            hint=f"Set DATABASES[{alias!r}]['OPTIONS'] = {{'transaction_mode': 'IMMEDIATE'}}.",
            id="asyncqueue.W001",
        )
    ]
