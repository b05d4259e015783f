"""Lets search find a version by the whole of each word. It knew only the first 12 characters of the first 64 words."""

import json
import re
from itertools import islice

import sqlalchemy as sa
import xxhash
from alembic import op

revision = "0016"
down_revision = "0015"

_WORD = re.compile(r"[^\W_]+(?:\.\d+)*")
_HASH = re.compile(r"[0-9a-f]{13,}")
_ROWS_AT_ONCE = 10_000


def upgrade():
    connection = op.get_bind()
    insert = sa.text(
        "INSERT INTO search_terms (term, version_id, from_report) VALUES (:term, :id, false) ON CONFLICT DO NOTHING"
    )
    rows = ({"term": each, "id": id} for id, texts in texts_of(connection) for each in missing_terms(texts))
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        connection.execute(insert, batch)


def texts_of(connection):
    """Yields each version's id with what its upload gave, and again with each branch that pushed it later."""
    uploads = sa.text(
        'SELECT v.id, m.name, v.label, v."commit", v.branch, v.tags FROM versions v JOIN models m ON m.id = v.model_id'
    )
    for id, model, label, commit, branch, tags in connection.execute(uploads).all():
        commit = commit[:12] if _HASH.fullmatch((commit or "").lower()) else commit
        yield id, [model, label, commit or "", branch or "", *json.loads(tags).values()]
    # Which versions a branch pushed again is stored under the hash of its name.
    branches = sa.text(
        "SELECT branch FROM builds UNION SELECT branch FROM versions UNION SELECT pushed_to FROM versions"
    )
    pushed = sa.text("SELECT version_id FROM search_terms WHERE term = :term")
    for branch in filter(None, connection.scalars(branches).all()):
        if missing_terms([branch]):
            for id in connection.scalars(pushed, {"term": term("later_branch", branch)}).all():
                yield id, [branch]


def missing_terms(texts):
    words = _WORD.findall(" ".join(texts).casefold())
    return {
        term("word", word[:length])
        for index, word in enumerate(words)
        for length in range(13 if index < 64 else min(3, len(word)), min(len(word), 256) + 1)
    }


def term(kind, text):
    return int.from_bytes(xxhash.xxh3_64_digest(f"{kind}\0{text}".encode()), "big", signed=True)
