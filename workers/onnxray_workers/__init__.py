"""The Celery application and the processes that analyse uploads."""
