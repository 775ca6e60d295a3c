from django.contrib import admin
from django.urls import path
from shop import views

from asyncqueue.django.dashboard import dashboard_urls

urlpatterns = [
    path("orders", views.order),
    path("receipts/<id>", views.receipt),
    path("admin/jobs/", dashboard_urls()),
    path("admin/", admin.site.urls),
]
