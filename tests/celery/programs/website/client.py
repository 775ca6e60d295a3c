import json
from contextlib import suppress
from pathlib import Path

import django
from django.db import connection, transaction
from django.utils.translation import gettext_lazy

django.setup()

from website import celery_app  # noqa: E402
from website.orders.models import Order  # noqa: E402
from website.orders.tasks import inspect, pay  # noqa: E402

with connection.schema_editor() as editor:
    editor.create_model(Order)
kept, dropped = Order.objects.create(), Order.objects.create()
with suppress(KeyError), transaction.atomic():
    pay.delay_on_commit(dropped.pk)
    raise KeyError
with transaction.atomic():
    pay.delay_on_commit(kept.pk)

# The worker has one process, so these run after the payment, and each after the one before.
observed = [repr(inspect.delay(fail).get(90, propagate=False)) for fail in (False, True, False)]
observed += [[order.paid for order in Order.objects.order_by("pk")], str(celery_app.timezone)]
observed.append(inspect.delay(gettext_lazy("")).get(30))
observed.append(celery_app.send_task("website.urls.declared_beside_the_views").get(30))
Path("observed.json").write_text(json.dumps(observed))
