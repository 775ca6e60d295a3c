import os

INSTALLED_APPS = ["website.orders"]
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db", "CONN_MAX_AGE": 0}
}
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
ROOT_URLCONF = "website.urls"
TIME_ZONE = "Asia/Tokyo"

CELERY_BROKER_URL = CELERY_RESULT_BACKEND = os.environ["BROKER"]
CELERY_TASK_DEFAULT_QUEUE = "site"
CELERY_TASK_SOFT_TIME_LIMIT = 40
CELERY_WORKER_PREFETCH_MULTIPLIER = 1
