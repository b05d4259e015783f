"""Tokens and browser sessions, and what each may see and do."""

import hashlib
import re
import secrets
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal

import sqlalchemy as sa

from onnxray.db.engine import now, upsert
from onnxray.db.tables import bundles, models, sessions, tokens
from onnxray.registry import names
from onnxray.registry.core import Registry
from onnxray.registry.errors import Conflict, Invalid, NotAllowed, NotFound

# Stands for every part of a bundle, since only a * matches so long a name.
_ANY_PART = "." + "~" * 129
Scope = Literal["read", "write", "admin", "runner"]
# What each scope includes. A runner's token does its jobs, and reads nothing else.
_INCLUDED: dict[Scope, set[Scope]] = {
    "read": {"read"},
    "write": {"read", "write"},
    "admin": {"read", "write", "admin", "runner"},
    "runner": {"runner"},
}


@dataclass(frozen=True)
class Access:
    """The default is everything, for open access and for the service's own work."""

    name: str | None = None  # The token's.
    scope: Scope = "admin"
    pattern: str | None = None  # Model names with * and ?, separated by commas.

    def allows(self, scope: Scope) -> bool:
        return scope in _INCLUDED[self.scope]

    def require(self, scope: Scope) -> None:
        if not self.allows(scope):
            raise NotAllowed(
                "insufficient_scope", f"This needs the {scope} scope; your token has {self.scope}."
            )

    def sees(self, model: str) -> bool:
        return not self.pattern or re.fullmatch(self._regex(), model) is not None

    def require_model(self, name: str) -> None:
        if not self.sees(name):
            raise NotAllowed("model_not_allowed", f"This token is limited to models named {self.pattern}.")

    def require_bundle(self, name: str) -> None:
        if self.pattern and not re.fullmatch(self._regex(), name + _ANY_PART):
            raise NotAllowed(
                "model_not_allowed",
                f"This token is limited to models named {self.pattern}, and this bundle needs {name}.* too.",
            )

    def require_all_models(self) -> None:
        if self.pattern:
            raise NotAllowed(
                "model_not_allowed", "This affects every model, and the token is limited to some."
            )

    def visible(self) -> sa.ColumnElement[bool]:
        """The condition on `models` that every look-up and list applies."""
        return models.c.name.regexp_match(self._regex()) if self.pattern else sa.true()

    def visible_bundles(self) -> sa.ColumnElement[bool]:
        """The condition on `bundles`: that the pattern covers whatever parts one may have."""
        return (bundles.c.name + _ANY_PART).regexp_match(self._regex()) if self.pattern else sa.true()

    def _regex(self) -> str:
        # A pattern holds only a name's characters, so this reads the same in Python and in PostgreSQL.
        meanings = str.maketrans({".": "[.]", "*": ".*", "?": ".", ",": "|"})
        return f"^({(self.pattern or '*').translate(meanings)})$"


# Tokens and browser sessions. Only digests are stored; the secrets are random, so SHA-256 is enough.


_PATTERN = r"[A-Za-z0-9._*?-]+(,[A-Za-z0-9._*?-]+)*"


@dataclass(frozen=True)
class Token:
    access: Access
    created_at: datetime


def create_token(registry: Registry, name: str, scope: Scope, pattern: str | None = None) -> str:
    """The secret, which cannot be shown again."""
    names.check_label(name, "A token's name")
    if pattern is not None:
        pattern = re.sub(r"\s*,\s*", ",", pattern.strip())
        if not re.fullmatch(_PATTERN, pattern):
            raise Invalid("invalid_pattern", "A pattern is model names with * and ?, separated by commas.")
    secret = f"onnxray_{secrets.token_hex(24)}"
    with registry.database.write() as connection:
        insert = upsert(connection, tokens).values(
            name=name, digest=_digest(secret), scope=scope, pattern=pattern, created_at=now(connection)
        )
        if connection.scalar(insert.on_conflict_do_nothing().returning(tokens.c.id)) is None:
            raise Conflict("token_exists", f"There is a token called {name}. Revoke it, or use another name.")
    return secret


def list_tokens(registry: Registry) -> list[Token]:
    with registry.database.read() as connection:
        rows = connection.execute(sa.select(tokens).order_by(tokens.c.id))
        return [Token(_access(row), row.created_at) for row in rows]


def revoke_token(registry: Registry, name: str) -> None:
    """Its browser sessions end with it."""
    with registry.database.write() as connection:
        if not connection.execute(sa.delete(tokens).where(tokens.c.name == name)).rowcount:
            raise NotFound("token_not_found", f"There is no token called {name}.")


def token_access(registry: Registry, secret: str) -> Access | None:
    return _find(registry, sa.select(tokens).where(tokens.c.digest == _digest(secret)))


def session_access(registry: Registry, secret: str) -> Access | None:
    current = sessions.c.digest == _digest(secret), sessions.c.expires_at > datetime.now().astimezone()
    return _find(registry, sa.select(tokens).join(sessions).where(*current))


def start_session(registry: Registry, token: str) -> str | None:
    """The session's secret, or None if the token is not valid or is a runner's."""
    secret = secrets.token_urlsafe(32)
    with registry.database.write() as connection:
        of_a_person = tokens.c.digest == _digest(token), tokens.c.scope != "runner"
        token_id = connection.scalar(sa.select(tokens.c.id).where(*of_a_person))
        if token_id is None:
            return None
        time = now(connection)
        expiry = time + timedelta(days=registry.settings.session_days)
        connection.execute(sa.delete(sessions).where(sessions.c.expires_at < time))
        connection.execute(
            sa.insert(sessions).values(digest=_digest(secret), token_id=token_id, expires_at=expiry)
        )
    return secret


def end_session(registry: Registry, secret: str) -> None:
    with registry.database.write() as connection:
        connection.execute(sa.delete(sessions).where(sessions.c.digest == _digest(secret)))


def _find(registry: Registry, query: sa.Select[Any]) -> Access | None:
    with registry.database.read() as connection:
        row = connection.execute(query).first()
    return None if row is None else _access(row)


def _access(row: sa.Row[Any]) -> Access:
    return Access(row.name, row.scope, row.pattern)


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
