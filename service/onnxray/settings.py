"""Every setting of the service. `ONNXRAY_MAX_FILES` sets `max_files`."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from onnxray.text.quantities import parse_amount

PREFIX = "ONNXRAY_"

# A host name, an IPv4 address, or an IPv6 address in brackets, in lower case.
HOST_PATTERN = r"(?:[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})*|\[[0-9a-f:.]+\])"


class SettingsError(ValueError):
    """The message names the variable and what it takes."""


def _size(text: str) -> int:
    with suppress(ValueError):
        if 0 < (size := parse_amount(text, "bytes")) < 1 << 62:
            return size
    raise ValueError("a size, such as 500MB or 64GiB")


def _whole(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\d{1,9}", text) or int(text) < least:
            raise ValueError(f"a whole number, at least {least}")
        return int(text)

    return parse


def _duration(text: str) -> float:
    if not re.fullmatch(r"\d{1,5}(\.\d+)?", text) or not float(text):
        raise ValueError("a number above 0 and below 100000")
    return float(text)


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(" or ".join(choices))
        return text.lower()

    return parse


def _url(*schemes: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        with suppress(ValueError):
            url = urlsplit(text)
            if "://" in text and url.scheme in schemes and url.port != 0:  # Reading the port checks it.
                return text
        starts = " or ".join(f"{scheme}://" for scheme in schemes)
        raise ValueError(f"a URL that starts with {starts}, with any password percent-encoded")

    return parse


def _hosts(text: str) -> tuple[str, ...]:
    return tuple(text.lower().replace(",", " ").split())


def _hosts_with_ports(text: str) -> tuple[str, ...]:
    entries = _hosts(text)
    for entry in entries:
        match = re.fullmatch(rf"(?:\*\.)?{HOST_PATTERN}(?::([1-9][0-9]{{0,4}}))?", entry)
        if match is None or int(match[1] or 0) > 65535:
            raise ValueError(
                "hosts without a scheme or a path, such as ci.example.com,*.example.org,10.0.0.5:8080"
            )
    return entries


def _setting(default: str | None, parse: Callable[[str], Any], meaning: str) -> Any:
    """`default` is written as a user would write it, since the manual shows it with `meaning`."""
    value = None if default is None else parse(default)
    return field(default=value, metadata={"parse": parse, "default": default, "meaning": meaning})


@dataclass(frozen=True, repr=False)  # URLs hold passwords.
class Settings:
    data_dir: Path = _setting(  # noqa: RUF009
        "onnxray-data", Path, "Holds temporary files, and whatever has no URL below."
    )
    database_url: str | None = _setting(
        None,
        _url("postgresql", "postgres", "postgresql+psycopg", "sqlite"),
        "`postgresql://user:password@host/database` or `sqlite:////path`.",
    )
    broker_url: str | None = _setting(None, _url("redis", "rediss"), "`redis://`, or `rediss://` for TLS.")
    storage_url: str | None = _setting(None, _url("file", "s3"), "`file:///path` or `s3://bucket/prefix`.")

    auth: str = _setting(
        "tokens",
        _one_of("tokens", "own-user", "open"),
        "Or `own-user`, the default of `serve` on loopback, or `open`.",
    )
    session_days: float = _setting("14", _duration, "How long a dashboard sign-in lasts.")
    allowed_hosts: tuple[str, ...] = _setting("", _hosts, "Host names to answer as, separated by commas.")
    public_url: str | None = _setting(None, _url("http", "https"), "The address behind a proxy.")
    trusted_proxies: int = _setting("0", _whole(0), "How many proxies set `X-Forwarded-*`.")

    max_upload_bytes: int = _setting("64GiB", _size, "A request's body.")
    max_unpacked_bytes: int = _setting("64GiB", _size, "An upload's files, unpacked.")
    max_files: int = _setting("20000", _whole(1), "Files in an upload.")
    max_nodes: int = _setting("1000000", _whole(1), "Nodes, also after expanding functions.")
    max_depth: int = _setting("30", _whole(0), "Nesting of subgraphs.")
    max_queue: int = _setting("1000", _whole(1), "Waiting jobs in one queue. Beyond it, the answer is 429.")
    job_seconds: float = _setting("1800", _duration, "Time for one analysis.")
    job_memory_bytes: int = _setting("8GiB", _size, "Memory for one analysis, on Linux.")
    max_results_bytes: int = _setting("1GiB", _size, "Cached diffs and checks. The oldest are dropped.")
    stall_seconds: float = _setting("60", _duration, "Silence in the middle of a transfer.")

    run: str = _setting("on", _one_of("on", "off"), "`off` switches the built-in runner off.")
    run_seconds: float = _setting("600", _duration, "Time for one run or fix.")
    run_memory_bytes: int = _setting("8GiB", _size, "Memory for one run or fix.")
    run_workers: int = _setting(
        "1", _whole(0), "Workers that `serve` starts for runs. With any, fixes get one too."
    )
    runner_wait_seconds: float = _setting("60", _duration, "How long a gate waits for an offline runner.")

    webhook_hosts: tuple[str, ...] = _setting("", _hosts_with_ports, "Hosts that webhooks may reach.")
    webhook_seconds: float = _setting("15", _duration, "Time for one attempt at a delivery.")

    web_processes: int = _setting("2", _whole(1), "Processes of one web server.")
    web_threads: int = _setting("128", _whole(3), "Threads of each. A quarter are kept free for reads.")
    workers: int = _setting("2", _whole(1), "Workers that `serve` starts for analyses and reports.")
    lease_seconds: float = _setting("30", _duration, "A job whose worker is silent so long is queued again.")
    sweep_seconds: float = _setting("5", _duration, "The sweeper's pause between rounds.")
    shutdown_seconds: float = _setting("25", _duration, "How long work may go on after SIGTERM.")
    retention_days: float | None = _setting(
        None, _duration, "How long model files are kept, if not for ever."
    )
    abandoned_hours: float = _setting("24", _duration, "When to remove files and samples that nothing uses.")
    log_format: str = _setting(
        "json", _one_of("json", "text"), "Or `text`, the default of `serve` on a terminal."
    )
    log_level: str = _setting(
        "info", _one_of("debug", "info", "warning", "error"), "Or `debug`, `warning` or `error`."
    )

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Settings":
        values = {}
        for setting in fields(cls):
            name = PREFIX + setting.name.upper()
            # An env file passed to `docker run` keeps its quotes, and one saved on Windows its CR.
            if text := environment.get(name, "").strip().strip("\"'"):
                try:
                    values[setting.name] = setting.metadata["parse"](text)
                except ValueError as error:
                    raise SettingsError(f"{name} must be {error}.") from None
        return cls(**values)


def variables() -> list[str]:
    return [PREFIX + setting.name.upper() for setting in fields(Settings)]


def misspelt_variables(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Variables that are no setting but resemble one. Not an error: Kubernetes sets ONNXRAY_* ones too."""
    known = [name.removeprefix(PREFIX) for name in variables()]
    strangers = [name.removeprefix(PREFIX) for name in environment if name.startswith(PREFIX)]
    return {
        PREFIX + name: PREFIX + near
        for name in strangers
        for near in difflib.get_close_matches(name, known, 1, 0.75)
        if near != name
    }
