"""Start the runtime's process and call it. A crash, a hang or too much memory becomes a `RuntimeFailure`."""

import contextlib
import errno
import itertools
import json
import math
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Self

from onnxray.report.provider_options import without_hidden_values
from onnxray.report.runs import Runtime
from onnxray.running.options import RunLimits
from onnxray.running.runtimes import DEFAULT_RUNTIME, is_reference
from onnxray.running.runtimes.base import (
    Feed,
    LoadOptions,
    NodeEvent,
    PlacedNode,
    RuntimeFailure,
    SessionFacts,
)
from onnxray.running.session import memory
from onnxray.running.session.channel import Channel, MessageTooLargeError, Setup
from onnxray.text.units import format_bytes

# All that the process learns of our environment, which may hold credentials.
_PASSED_ON = """PATH LD_LIBRARY_PATH DYLD_LIBRARY_PATH ADSP_LIBRARY_PATH
    CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL
    ZE_AFFINITY_MASK VK_ICD_FILENAMES VK_DRIVER_FILES MESA_VK_DEVICE_SELECT DRI_PRIME""".split()
_ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONUTF8": "1"}
CHUNK_BYTES = 8 << 20
# What a model causes by the names that it gives its data files.
_BAD_NAME = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)
# A smaller model loads sooner than a process starts. Two larger ones, loading at once, would raise the peak memory.
_SIZES_LOADED_APART = range(8 << 20, 256 << 20)


class CrashError(RuntimeFailure):
    """The runtime's process died. Its sessions are gone, and the next load starts another."""


class OutOfTimeError(RuntimeFailure):
    """The run met its limit on time. A runtime that was still busy has been ended."""


class MachineError(RuntimeFailure):
    """The runtime's process was killed, or could not be started. That says nothing about the model."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "unsupported")


@dataclass
class Interruptions:
    """What has stopped a runtime's work, whether or not the caller caught the exception."""

    machine_faults: list[MachineError | OSError] = field(default_factory=list)
    crashes: list[CrashError] = field(default_factory=list)
    timeouts: list[OutOfTimeError] = field(default_factory=list)

    def note(self, error: Exception) -> None:
        if isinstance(error, CrashError) and error not in self.crashes:
            self.crashes.append(error)
        elif isinstance(error, OutOfTimeError) and error not in self.timeouts:
            self.timeouts.append(error)
        elif isinstance(error, MachineError) or (isinstance(error, OSError) and error.errno not in _BAD_NAME):
            self.machine_faults.append(error)

    def clear(self) -> None:
        self.machine_faults, self.crashes, self.timeouts = [], [], []


class RuntimeProcess:
    """One runtime in a process of its own, which dies with the thread that started it.

    The process is confined to a folder of its own within `scratch`. A model is linked into it while it is loaded, or
    copied if it lies on another file system. Only `unconfined` lifts that, and no failure does.
    """

    def __init__(
        self,
        runtime: str = DEFAULT_RUNTIME,
        limits: RunLimits | None = None,
        provider: str | None = None,
        provider_options: Mapping[str, str] | None = None,
        scratch: Path | None = None,
        *,
        unconfined: bool = False,
    ) -> None:
        self.runtime = runtime
        self.is_reference = is_reference(runtime, provider)
        self.limits = limits or RunLimits()
        self.deadline = math.inf  # By `time.monotonic`.
        self.identity: Runtime | None = None  # Known once it has answered.
        self.is_confined: bool | None = None  # Likewise.
        self.why_not_confined: str | None = None
        self.interruptions = Interruptions()
        self._scratch = scratch
        self._unconfined = unconfined
        self._provider = provider
        self._provider_options = dict(provider_options or {})
        self._on_cpu: RuntimeProcess | None = None
        self._second: RuntimeProcess | None = None
        self._shares_memory_with: RuntimeProcess | None = None
        self._keys = itertools.count()
        self._open_keys: set[int] = set()
        self._origins: dict[
            str, str
        ] = {}  # The folder that each loaded model came from, by the one that it is in.
        self._child: subprocess.Popen[bytes] | None = None
        self._has_answered = False

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        for process in filter(None, (self, self._on_cpu, self._second)):
            process.stop()

    def second(self, model_bytes: int) -> "RuntimeProcess | None":
        """Starts and returns a process like this one, if a model of that size is best loaded there meanwhile.

        The two share one limit on memory: each call may take what the other process does not hold when it begins.
        """
        has_room = 8 * model_bytes < self.limits.memory_bytes
        if not (self.is_reference and model_bytes in _SIZES_LOADED_APART and has_room):
            return None
        second = self._second = self._second or RuntimeProcess(limits=self.limits, scratch=self._scratch)
        second.deadline, second.interruptions = self.deadline, self.interruptions
        self._shares_memory_with, second._shares_memory_with = second, self
        second.start_early()
        return second

    def start_early(self, model: Path | None = None, base: Path | None = None) -> None:
        """Starts the processes for these files while the caller analyses them. If it cannot, a load says why."""
        with contextlib.suppress(OSError):
            if self._child is None:
                self._start()
            if model and base:
                self.second(max(model.stat().st_size, base.stat().st_size))

    def await_reply(self, seconds: float) -> None:
        """Waits at most that long for the load that was begun, so that it disturbs no timing."""
        if self._child is not None:
            select.select([self._channel], [], [], seconds)

    def on_cpu(self) -> "RuntimeProcess":
        """Returns ONNX Runtime on the CPU: this process, or one under the same limits that starts when needed."""
        if self.is_reference:
            return self
        self._on_cpu = self._on_cpu or RuntimeProcess(limits=self.limits, scratch=self._scratch)
        self._on_cpu.deadline, self._on_cpu.interruptions = self.deadline, self.interruptions
        return self._on_cpu

    @property
    def version(self) -> str | None:
        return self.identity.version if self.identity else None

    def identify(self) -> Runtime:
        """Returns the runtime's version and provider. Raises RuntimeFailure if it is not installed."""
        if self.identity is None:
            if self._child is None:
                self._start()
            self._exchange(None)
        assert self.identity is not None
        return self.identity

    def seconds_waited_for_cores(self) -> float | None:
        """Returns how long its threads have been ready to run without a core, in all. Only Linux says."""
        if self._child is None:
            return None
        waits = []
        for thread in Path(f"/proc/{self._child.pid}/task").glob("*/schedstat"):
            with contextlib.suppress(OSError):  # The thread has just ended.
                waits.append(int(thread.read_text().split()[1]) / 1e9)
        return sum(waits) if waits else None

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def check_time(self) -> None:
        """Raises OutOfTimeError after the deadline. Long work in this process calls it as it goes."""
        if self.seconds_left() <= 0:
            failure = self._out_of_time()
            self.interruptions.note(failure)
            raise failure

    def load(self, path: Path, options: LoadOptions) -> "RemoteSession":
        """The runtime sees only this file."""
        return self.begin_load(path, options)()

    def begin_load(
        self, path: Path, options: LoadOptions, *, with_folder: bool = False, copied: Collection[Path] = ()
    ) -> Callable[[], "RemoteSession"]:
        """Returns a function that waits for the session. Until it is called, the process may only be stopped.

        `with_folder` shows the runtime all that the file's folder holds: as links, but for the `copied` files.
        """
        self.check_time()
        if self._child is None:
            with self.noting_machine_faults():
                self._start()
        self._exchange(None)  # It may have to be started again, in another folder.
        key = next(self._keys)
        shown, written = self._models / str(key), self._writable / str(key)
        wanted = options.optimised_path
        graph = os.path.basename(wanted)
        if wanted:
            options = options._replace(optimised_path=str(written / graph))

        def finish() -> RemoteSession:
            try:
                seconds = self._exchange(None, awaits_reply=True)
                self._open_keys.add(key)
                if wanted:
                    with self.noting_machine_faults():
                        for name in filter(lambda name: (written / name).is_file(), (graph, f"{graph}.data")):
                            shutil.move(written / name, Path(wanted).with_name(name))
            except BaseException:
                self._withdraw(key)
                raise
            finally:
                shutil.rmtree(written, ignore_errors=True)
            return RemoteSession(self, key, seconds)

        try:
            with self.noting_machine_faults():
                for source in path.parent.rglob("*") if with_folder else [path]:
                    target = shown / source.relative_to(path.parent)
                    if source.is_dir():  # A data file's location may pass through an empty one.
                        target.mkdir(parents=True, exist_ok=True)
                    elif source in copied:
                        self._copy(source, target)
                    else:
                        self.link_or_copy(source, target)
                written.mkdir()
            self._origins[str(shown)] = str(path.parent)
            self._exchange(["load", key, str(shown / path.name), options])
        except BaseException:
            self._withdraw(key)
            raise
        return finish

    def link_or_copy(self, source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source.resolve(), target)
        except OSError:
            self._copy(source, target)

    def _copy(self, source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with source.open("rb") as original, target.open("xb") as copy:
            while chunk := original.read(CHUNK_BYTES):
                self.check_time()
                copy.write(chunk)

    @contextlib.contextmanager
    def noting_machine_faults(self) -> Iterator[None]:
        """Wraps work on the files that the runtime needs."""
        try:
            yield
        except OSError as error:
            self.interruptions.note(error)
            raise

    def call(self, method: str, key: int, *arguments: Any) -> Any:
        if key not in self._open_keys:
            raise RuntimeFailure("The runtime's process had already ended.", "unsupported")
        try:
            return self._exchange([method, key, *arguments], awaits_reply=True)
        finally:
            if method == "close":
                self._withdraw(key)

    def _withdraw(self, key: int) -> None:
        self._open_keys.discard(key)
        self._origins.pop(str(self._models / str(key)), None)
        shutil.rmtree(self._models / str(key), ignore_errors=True)

    def _start(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="onnxray-runtime-", dir=self._scratch)
        # The models are apart, since writing to a hard link would change the stored file.
        self._models, self._writable = (
            Path(self._folder.name, name).resolve() for name in ("models", "scratch")
        )
        self._models.mkdir()
        self._writable.mkdir()
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        self._log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `stop`.
        environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ} | _ENVIRONMENT
        environment["PYTHONPATH"] = os.pathsep.join(entry for entry in sys.path if os.path.isabs(entry))
        environment["TMPDIR"] = environment["HOME"] = str(self._writable)
        setup = Setup(
            self.runtime,
            self._provider,
            self._provider_options,
            theirs.fileno(),
            os.getpid(),
            self.limits.memory_bytes,
            str(self._models),
            str(self._writable),
            self._unconfined,
        )
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "onnxray.running.session.host", json.dumps(setup)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                env=environment,
                cwd="/",
                pass_fds=[theirs.fileno()],
            )
        self._has_answered = False

    def interrupt(self) -> None:
        """Makes the calls of another thread fail at once. Stop the process when that thread is done."""
        self.deadline, self.interruptions = -math.inf, Interruptions()
        if child := self._child:
            child.kill()

    def stop(self) -> None:
        """Ends the process and its sessions. The next load starts another."""
        if self._child is not None:
            self._child.kill()
            self._child.wait()
            self._channel.close()
            self._log.close()
            self._folder.cleanup()
            self._child = None
            self._open_keys.clear()

    def _exchange(self, request: list[Any] | None, *, awaits_reply: bool = False) -> Any:
        """First awaits the greeting that the process sends when it has started."""
        self._channel.deadline = None if self.deadline == math.inf else self.deadline
        try:
            if not self._has_answered:
                self._receive_greeting()
            if request is not None:
                if self._child and (other := self._shares_memory_with):
                    memory.reserve(self._child.pid, other._held_bytes())
                self._channel.send(request)
            if not awaits_reply:
                return None
            status, result = self._channel.receive(self.limits.memory_bytes / 2)
        except TimeoutError:
            failure = self._out_of_time()
        except (MessageTooLargeError, MemoryError):
            failure = self._out_of_memory()
        except (EOFError, ValueError, TypeError, KeyError):
            failure = self._cause_of_death()
        else:
            if status == "done":
                return result
            message, cause, *blamed = result
            message = without_hidden_values(message, self._provider_options).replace(f"{self._writable}/", "")
            for shown, origin in sorted(self._origins.items(), reverse=True):  # Folder 10 before folder 1.
                message = message.replace(shown, origin)
            raise self._out_of_memory() if cause == "memory" else RuntimeFailure(message, cause, *blamed)
        self.stop()
        self.interruptions.note(failure)
        raise failure

    def _held_bytes(self) -> int:
        if self._child is None or not self._has_answered:
            return 0
        return memory.held_bytes(self._child.pid, self.limits.memory_bytes)

    def _receive_greeting(self) -> None:
        status, result = self._channel.receive()
        if status != "done":
            self.stop()
            message = without_hidden_values(result[0], self._provider_options)
            if self.identity is None:
                raise RuntimeFailure(message, result[1])
            failure = MachineError(message)  # It has started before.
            self.interruptions.note(failure)
            raise failure
        why_not_confined, version, provider, provider_version, is_emulated = result
        self.why_not_confined = self.why_not_confined or why_not_confined
        self.is_confined = self.why_not_confined is None
        self.identity = Runtime(
            self.runtime, version, provider, provider_version, is_emulated, self._provider_options
        )
        self._has_answered = True

    def _cause_of_death(self) -> RuntimeFailure:
        assert self._child is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(0.5)
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 100_000))
        log = without_hidden_values(self._log.read().decode(errors="replace"), self._provider_options)
        last_line = log[-2000:].strip().rpartition("\n")[2]
        code = self._child.returncode
        if code == -signal.SIGKILL:
            return MachineError(
                "The runtime's process was killed, as happens when a machine runs out of memory."
            )
        if not self._has_answered:
            return MachineError(f"{self.runtime} could not be started: {last_line}")
        if any(sign in last_line for sign in ("bad_alloc", "MemoryError", "annot allocate")):
            return self._out_of_memory()
        if code is None or code >= 0 or -code in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            return MachineError(f"The runtime's process was ended. {last_line}".strip())
        return CrashError(f"The runtime crashed ({signal.strsignal(-code)}). {last_line}".strip())

    def _out_of_time(self) -> RuntimeFailure:
        return OutOfTimeError(
            f"It did not finish within the limit of {self.limits.seconds:g} s.", "unsupported"
        )

    def _out_of_memory(self) -> RuntimeFailure:
        limit = format_bytes(self.limits.memory_bytes)
        return RuntimeFailure(f"It needs more memory than the limit of {limit}.", "memory")


class RemoteSession:
    """A loaded model in the runtime's process. Every method may raise `RuntimeFailure`."""

    def __init__(self, process: RuntimeProcess, key: int, load_seconds: float) -> None:
        self._process = process
        self._key = key
        self.load_seconds = load_seconds
        self.last_seconds = 0.0  # Of the latest `run`.
        self.inference_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        return self._key in self._process._open_keys

    def close(self) -> None:
        with contextlib.suppress(RuntimeFailure):
            self._process.call("close", self._key)

    def run(self, feed: Feed) -> Feed:
        outputs, self.last_seconds = self._process.call("run", self._key, feed)
        self.inference_count += 1
        return dict(outputs)

    def end_profile(self) -> list[NodeEvent]:
        return [NodeEvent(*event) for event in self._process.call("end_profile", self._key)]

    def facts(self) -> SessionFacts:
        threads, precision, placed = self._process.call("facts", self._key)
        return SessionFacts(
            threads, precision, None if placed is None else [PlacedNode(*node) for node in placed]
        )

    def prepare(self, feed: Feed) -> None:
        """Sets the inputs that the two methods below are timed on."""
        self._process.call("prepare", self._key, feed)

    def wall_times(self, seconds: float, fewest: int, most: int) -> list[float]:
        """Runs for about that long, and returns the seconds that each inference took."""
        times: list[float] = self._process.call("wall_times", self._key, seconds, fewest, most)
        self.inference_count += len(times)
        return times

    def cpu_time(self, count: int) -> float:
        """Returns the seconds that this many inferences take: of CPU time, or of wall time on an accelerator."""
        seconds: float = self._process.call("cpu_time", self._key, count)
        self.inference_count += count
        return seconds

    def peak_memory(self) -> int | None:
        """Returns the most bytes that the process has held beyond those it had when idle."""
        peak: int | None = self._process.call("peak_memory", self._key)
        return peak
