"""ETags and the conditions on them, which keep one edit from silently replacing another."""

from flask import request
from werkzeug.http import quote_etag


def etag(revision: str) -> dict[str, str]:
    return {"ETag": quote_etag(revision)}


def is_expected(revision: str | None) -> bool:
    """Whether If-Match and If-None-Match allow a change to this revision, or with None to what does not exist."""
    # A proxy that compresses an answer marks its ETag as weak, so that makes no difference here.
    if revision is None:
        return not request.if_match
    if request.if_match and not request.if_match.contains_weak(revision):
        return False
    return not request.if_none_match.contains_weak(revision)
