"""The queues that wake workers. This file imports no Celery, so that commands start quickly.

Jobs live in the jobs table. A message only says "there is work", and its task takes the job whose turn it is, so
a message that is lost, late or repeated does no harm. The sweeper replaces lost messages.
"""

from typing import Literal, get_args

Queue = Literal["analyses", "reports", "deliveries", "runs", "fixes"]
QUEUES: tuple[Queue, ...] = get_args(Queue)
