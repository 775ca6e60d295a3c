"""The part of `celery.utils` that programs use."""
