from django.test import TestCase

from asyncqueue.django import app
from asyncqueue.testing import Harness
from shop.models import Order


class OrderTests(TestCase):
    def setUp(self):
        self.jobs = self.enterContext(Harness(app))

    def test_an_order_gets_its_receipt_and_its_points(self):
        self.client.post("/orders", {"email": "ada@example.com", "total": "12.50"})
        self.jobs.drain_sync()
        order = Order.objects.get()
        self.assertEqual(order.receipt, f"Order {order.pk}: 12.50 paid by ada@example.com")
        self.assertEqual(order.points, 12)
