"""`onnxray serve`: the whole service on one machine, as child processes that are restarted if they die."""

import contextlib
import ipaddress
import logging
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click

from onnxray.cli.server_commands import data_dir_option, host_option, listen, open_registry, port_option
from onnxray.lifetime import end_with_parent
from onnxray.settings import Settings

_HEALTHY_SECONDS = 10
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 8.0

_log = logging.getLogger(__name__)


@click.command("serve")
@host_option
@port_option
@data_dir_option
def command(host: str, port: int, data_dir: Path) -> None:
    """Migrate, then run the web server, the workers and the sweeper.

    On loopback you need no token, but other users and callers through a proxy do. On any other address everyone
    does. Ctrl-C stops everything, and a process that dies is started again.
    """
    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        shown = f"[{address}]" if ":" in address else address
        if sys.stderr.isatty():
            _default("ONNXRAY_LOG_FORMAT", "text")
        with open_registry(data_dir, "serve", migrating=True) as registry:
            settings = registry.settings
        # Behind a proxy, loopback no longer means that the caller is on this machine.
        is_behind_proxy = settings.public_url or settings.trusted_proxies
        if ipaddress.ip_address(address).is_loopback and not is_behind_proxy:
            _default("ONNXRAY_AUTH", "own-user")
        click.echo(f"onnxray is at http://{shown}:{port}, with its data in {settings.data_dir}", err=True)
        if Settings.from_environment().auth == "tokens":
            click.echo(
                f"It needs a token: onnxray token create NAME --data-dir {settings.data_dir}", err=True
            )
        common = ("--data-dir", str(settings.data_dir))
        web = ChildRole(("web", *common, "--socket-fd", str(listener.fileno())), (listener.fileno(),))
        workers = [ChildRole(("worker", *common, "--queues", queues)) for queues in _worker_queues(settings)]
        Supervisor([web, *workers, ChildRole(("sweeper", *common))], settings.shutdown_seconds + 5).run()


def _worker_queues(settings: Settings) -> list[str]:
    """Returns the queues of each worker. Slow kinds of job have their own, so that they delay no other kind."""
    running = (
        ["runs"] * settings.run_workers + ["fixes"] if settings.run == "on" and settings.run_workers else []
    )
    if settings.webhook_hosts:
        return ["analyses,reports"] * settings.workers + ["deliveries"] + running
    # With no host allowed, a delivery that is left over fails at once.
    return ["analyses,reports,deliveries"] * settings.workers + running


def _default(variable: str, value: str) -> None:
    """Sets an environment variable that is unset or blank. The roles' processes inherit it."""
    if not os.environ.get(variable, "").strip():
        os.environ[variable] = value


@dataclass
class ChildRole:
    arguments: tuple[str, ...]
    descriptors: tuple[int, ...] = ()
    process: subprocess.Popen[bytes] | None = None
    start_at: float = 0
    delay: float = 0

    def keep_running(self) -> None:
        time_now = time.monotonic()
        if self.process is None and time_now >= self.start_at:
            self.start_at = time_now
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "onnxray.cli", *self.arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=self.descriptors,
                start_new_session=True,  # Ctrl-C reaches only the supervisor, which stops the roles in order.
                preexec_fn=partial(end_with_parent, os.getpid(), signal.SIGTERM),
            )
        elif self.process is not None and self.process.poll() is not None:
            healthy = time_now - self.start_at > _HEALTHY_SECONDS
            self.delay = 0 if healthy else min(max(2 * self.delay, _FIRST_DELAY), _LONGEST_DELAY)
            _log.warning(
                "The %s ended with %d and will start again", self.arguments[0], self.process.returncode
            )
            self.kill()
            self.start_at = time_now + self.delay

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def kill(self) -> None:
        """Kills the process and whatever it has started."""
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None


class Supervisor:
    def __init__(self, roles: list[ChildRole], grace_seconds: float) -> None:
        self._roles = roles
        self._grace_seconds = grace_seconds
        self._stop_requests: list[float] = []

    def run(self) -> None:
        """Keeps the roles running until a signal to stop. A second one stops everything at once."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, lambda *_: self._stop_requests.append(time.monotonic()))
        try:
            while not self._stop_requests:
                for role in self._roles:
                    role.keep_running()
                time.sleep(0.1)
            self._let_roles_end()
        finally:
            for role in self._roles:
                role.kill()

    def _let_roles_end(self) -> None:
        _log.info("Stopping once the work under way has ended. Ctrl-C again stops at once.")
        for role in self._roles:
            if role.process is not None:
                role.process.terminate()
        asked = self._stop_requests[0]
        while any(role.running for role in self._roles) and time.monotonic() < asked + self._grace_seconds:
            if self._stop_requests[-1] > asked + 0.3:  # make passes one Ctrl-C on as a second signal.
                return
            time.sleep(0.05)
