from celery import shared_task
from django.db import connection

from website.orders.models import Order


@shared_task
def pay(order):
    Order.objects.filter(pk=order).update(paid=True)


@shared_task(bind=True)
def inspect(self, fail=False):
    was_open = connection.connection is not None
    Order.objects.count()
    if fail:
        raise Order.DoesNotExist
    return was_open, self.request.delivery_info["routing_key"], self.soft_time_limit
