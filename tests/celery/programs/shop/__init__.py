"""A Celery program. The tests run it as it is, and again with its imports changed."""
