"""For a process that `manage.py` didn't start: `asyncqueue worker asyncqueue.django.entry:app`."""

from asyncqueue.django.project import load_app

app = load_app()
