from celery import shared_task

urlpatterns = []


@shared_task
def declared_beside_the_views():
    return "found"
