"""At each release, keep what it stores and answers: python -m tests.service.releases.snapshot [DATA_FOLDER]

The dump is a new folder beside this file. DATA_FOLDER is one that an earlier release wrote, whose models are
then carried along.
"""

import base64
import hashlib
import json
import lzma
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from onnxray import __version__
from tests.service.receiver import Receiver
from tests.service.releases import answers, history
from tests.support.stack import ONNXRAY, Client, Stack

RELEASES = Path(__file__).parent
# These stand in a dump for the random secrets.
TOKEN_SECRETS = {name: f"onnxray_example_{name}" for name in history.TOKENS}
WEBHOOK_SECRET = "whsec_" + base64.b64encode(b"an example, and no secret").decode()


def service(folder, **settings):
    """A stack that is not started yet. It makes no token of its own, since it has the header of one."""
    stack = Stack(folder, auth="tokens", run="on", **settings)
    stack.headers = Client(stack.url, TOKEN_SECRETS["admin"]).headers
    return stack


def restore(dump, data_dir):
    shutil.unpack_archive(dump / "files.zip", data_dir / "files")
    with closing(sqlite3.connect(data_dir / "onnxray.sqlite")) as database:
        database.execute("PRAGMA synchronous = OFF")
        database.executescript(lzma.decompress((dump / "database.sql.xz").read_bytes()).decode())


def recorded_answers(dump):
    return json.loads(lzma.decompress((dump / "answers.json.xz").read_bytes()))


def write_dump(earlier_data=None, command=ONNXRAY):
    with tempfile.TemporaryDirectory() as scratch, Receiver() as receiver:
        writer = service(Path(scratch, "writer"), command=command, webhook_hosts=receiver.host)
        if earlier_data:
            shutil.copytree(earlier_data, writer.data_dir)
        with writer:
            history.write_history(writer, history.create_tokens(writer), receiver)
        dump = Path(scratch, "dump")
        schema = _save(writer.data_dir, dump)

        # The answers are given from the dump itself, so they rest on nothing that it lacks.
        reader = service(Path(scratch, "reader"), command=command)
        restore(dump, reader.data_dir)
        with reader:
            answers.settle(reader)
            recorded = answers.record(reader.url, TOKEN_SECRETS)
        _write_compressed(dump / "answers.json.xz", json.dumps(recorded, indent=1))
        shutil.copytree(dump, RELEASES / f"{__version__}-schema-{schema}")  # Never over a released one.


def _save(data_dir, dump):
    """Writes the database and the files, and returns the schema's number."""
    dump.mkdir()
    shutil.rmtree(data_dir / "files" / "scratch", ignore_errors=True)
    shutil.make_archive(dump / "files", "zip", data_dir / "files")
    with closing(sqlite3.connect(data_dir / "onnxray.sqlite")) as database:
        for name, secret in TOKEN_SECRETS.items():
            digest = hashlib.sha256(secret.encode()).hexdigest()
            database.execute("UPDATE tokens SET digest = ? WHERE name = ?", [digest, name])
        for column in ("secret", "old_secret"):
            database.execute(f"UPDATE webhooks SET {column} = ? WHERE {column} NOT NULL", [WEBHOOK_SECRET])
        _write_compressed(dump / "database.sql.xz", "\n".join(database.iterdump()))
        return database.execute("SELECT version_num FROM alembic_version").fetchone()[0]


def _write_compressed(path, text):
    assert tempfile.gettempdir() not in text and sys.prefix not in text, f"{path.name} names a local path"
    path.write_bytes(lzma.compress(f"{text}\n".encode()))


if __name__ == "__main__":
    write_dump(*sys.argv[1:2])
