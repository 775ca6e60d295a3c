"""One task of Django's own kind, and one of asyncqueue's. A worker runs both."""

from decimal import Decimal

from asyncqueue.django import app
from shop.models import Order

try:
    from django.tasks import task
except ImportError:  # Django 5.2
    from django_tasks import task


@task(priority=10)
def write_receipt(order_id):
    order = Order.objects.get(pk=order_id)
    order.receipt = f"Order {order.pk}: {order.total} paid by {order.email}"
    order.save(update_fields=["receipt"])
    return order.receipt


@app.task(timeout=30)
async def award_points(order_id: int, total: Decimal) -> None:
    await Order.objects.filter(pk=order_id).aupdate(points=int(total))
