from django.db import connection, transaction
from django.forms import modelform_factory
from django.http import Http404, JsonResponse
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from shop.models import Order
from shop.tasks import award_points, write_receipt

try:
    from django.tasks.exceptions import TaskResultDoesNotExist
except ImportError:  # Django 5.2
    from django_tasks.exceptions import TaskResultDoesNotExist

OrderForm = modelform_factory(Order, fields=["email", "total"])


@csrf_exempt
@require_POST
def order(request):
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    with transaction.atomic():  # the order and its two jobs are stored together, or not at all
        order = form.save()
        result = write_receipt.enqueue(order.pk)
        award_points.options(tx=connection).enqueue_sync(order.pk, order.total)
    return JsonResponse({"id": result.id}, status=202)


def receipt(request, id):
    try:
        result = write_receipt.get_result(id)
    except TaskResultDoesNotExist:
        raise Http404 from None
    done = result.status == "SUCCESSFUL"
    return JsonResponse({"status": result.status, "receipt": result.return_value if done else None})
