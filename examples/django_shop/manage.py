"""A shop that sends receipts in the background, with its jobs in its own database.

    python manage.py migrate && python manage.py createsuperuser
    gunicorn config.wsgi                    # or: uvicorn config.asgi:application
    python manage.py asyncqueue worker

    curl localhost:8000/orders -d email=ada@example.com -d total=12.50
    curl localhost:8000/receipts/ID

The dashboard is at localhost:8000/admin/jobs/.
"""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "config.settings")
    execute_from_command_line(sys.argv)
