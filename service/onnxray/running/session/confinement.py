"""Confine this process and its children, for good, with two features of Linux that need no privilege.

Landlock limits which files it can open, and keeps it from tracing other processes. A seccomp filter denies every new
socket, since Landlock covers TCP only from Linux 6.7, and UDP and Unix sockets much later. The filter also denies
changes to a file's mode, owner and times, which Landlock leaves open.

The system calls are made directly. The Python bindings that cover them are young, and start `ldconfig` to find libc.
"""

import contextlib
import ctypes
import errno
import glob
import os
import platform
import struct
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

# Rights to files, from linux/landlock.h.
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR, _REMOVE_FILE = (1 << bit for bit in range(6))
_MAKE_DIR, _MAKE_FILE, _REFER, _TRUNCATE, _IOCTL = (1 << bit for bit in (7, 8, 13, 14, 15))
_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL
_READ = _READ_FILE | _READ_DIR
# It has no right to make a symbolic link, which the parent might follow.
_WRITE = _READ | _WRITE_FILE | _TRUNCATE | _MAKE_DIR | _MAKE_FILE | _REMOVE_DIR | _REMOVE_FILE | _REFER
_RIGHT_COUNTS = {1: 13, 2: 14, 3: 15, 4: 15}  # By Landlock's ABI. Later ones have at least 16.
_SCOPES_ABI, _SIGNAL_SCOPE = 6, 2
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446

# Not all of /usr or /opt, where a service may keep its data.
_LIBRARIES = """/lib /lib64 /usr/lib /usr/lib64 /usr/local/lib /usr/local/lib64 /usr/local/cuda* /opt/rocm*
    /opt/amdgpu* /opt/intel /opt/nvidia /opt/google/chrome /nix/store""".split()
_SYSTEM_FACTS = """/etc/ld.so.cache /etc/localtime /etc/os-release /etc/vulkan /etc/OpenCL /usr/share/vulkan
    /usr/share/locale /usr/share/zoneinfo /usr/share/libdrm /usr/share/drirc.d /usr/share/glvnd /sys /proc/self
    /proc/cpuinfo /proc/meminfo /proc/stat /proc/devices /proc/modules /proc/driver /proc/sys/vm
    /dev/random /dev/urandom /dev/zero""".split()
_ACCELERATORS = """/dev/dri /dev/accel /dev/kfd /dev/dxg /dev/nvidia* /dev/nvhost* /dev/nvmap /dev/nvgpu /dev/mali*
    /dev/kgsl* /dev/fastrpc* /dev/adsprpc* /dev/dma_heap /dev/ion /proc/self/task""".split()
_PATH_VARIABLES = ("LD_LIBRARY_PATH", "ADSP_LIBRARY_PATH", "VK_ICD_FILENAMES", "VK_DRIVER_FILES")

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # As seccomp names them.
# The numbers of the system calls that are denied, on each of those.
_DENIED_CALLS = {
    "socket, socketpair": ([41, 53], [198, 199]),
    "io_uring_setup, since a ring can make sockets": ([425], [425]),
    "truncate, which Landlock sees only from Linux 6.2": ([76], [45]),
    "chmod and its kin": ([90, 91, 268, 452], [52, 53, 452]),
    "chown": ([92, 93, 94, 260], [54, 55]),
    "utime": ([132, 235, 261, 280], [88]),
    "setxattr, removexattr": ([188, 189, 190, 197, 198, 199, 463, 466], [5, 6, 7, 14, 15, 16, 463, 466]),
    "add_key, request_key, keyctl": ([248, 249, 250], [217, 218, 219]),
    "shmat, which reaches the memory of other programs": ([30], [196]),
}
_FIRST_X32_CALL = 0x40000000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 22, 38
_CAP_DAC_OVERRIDE = 1 << 1
# What a kernel answers if it lacks a feature, or a container if it forbids one.
_NOT_AVAILABLE = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, errno.EPERM, errno.EACCES)


def confine(models: Path, scratch: Path, *, has_device: bool, named: Iterable[str] = ()) -> str | None:
    """Returns None if all of it applied, or else what this machine lacks. Any other failure raises OSError.

    The process may then read `models`, its libraries and facts about the machine, and write only in `scratch`. `named`
    holds the values of a provider's options: it may write in a folder that is one, and read a file that is, with the
    libraries beside it. Call it before a thread is started, since it covers only new ones.
    """
    if sys.platform != "linux" or platform.machine() not in _ARCHITECTURES or sys.maxsize < 2**32:
        return "That needs 64-bit Linux on an x86 or Arm processor."
    rules = [(str(models), _READ), (str(scratch), _WRITE), (os.devnull, _WRITE)]
    rules += [(path, _READ | _EXECUTE) for path in (*_matching(_LIBRARIES), *_chosen_libraries(), *_python())]
    rules += [(path, _READ) for path in _SYSTEM_FACTS]
    if has_device:
        rules += [(path, _READ | _WRITE_FILE | _TRUNCATE | _IOCTL) for path in _matching(_ACCELERATORS)]
    for path in filter(os.path.isabs, named):
        if os.path.isdir(path):
            rules.append((path, _WRITE))
        elif os.path.isfile(path):
            rules += [(str(file), _READ) for file in (path, *Path(path).parent.glob("lib*.so*"))]
    libc = ctypes.CDLL(None, use_errno=True)
    if not _is_available(libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))):
        return "This kernel or container does not let a process give up its privileges."
    # Each is worth having without the others.
    applied = {
        "Landlock (Linux 5.13 or later), which limits its files": _limit_files(libc, rules),
        "capset, which drops root's rights": _drop_capabilities(libc),
        "seccomp, which keeps it from the network": _deny_calls(libc),
    }
    lacking = [feature for feature, has_applied in applied.items() if not has_applied]
    return f"This kernel or container does not allow {', nor '.join(lacking)}." if lacking else None


def _is_available(result: int) -> bool:
    """Returns whether a system call succeeded. Raises OSError if it failed for a reason that may pass."""
    if result < 0 and (code := ctypes.get_errno()) not in _NOT_AVAILABLE:
        raise OSError(code, f"The process could not be confined: {os.strerror(code)}")
    return result >= 0


def _matching(patterns: list[str]) -> list[str]:
    return [path for pattern in patterns for path in glob.glob(pattern)]


def _chosen_libraries() -> list[str]:
    """Returns where the loader's settings and the environment say that libraries are."""
    paths = [path for name in _PATH_VARIABLES for path in os.environ.get(name, "").split(os.pathsep)]
    for settings in glob.glob("/etc/ld.so.conf.d/*.conf"):
        with contextlib.suppress(OSError):
            paths += Path(settings).read_text(errors="replace").splitlines()
    return [os.path.dirname(path) if os.path.isfile(path) else path for path in paths if os.path.isabs(path)]


def _python() -> Iterator[str]:
    """Yields Python's libraries. Its path may hold the working folder, with a database, so that gives only packages."""
    yield from (os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    yield from (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]))
    for entry in filter(os.path.isabs, sys.path):
        if os.path.basename(entry) in ("site-packages", "dist-packages", "lib-dynload"):
            yield entry
        else:
            for pattern in ("*/__init__.py", "*.libs/."):
                yield from map(os.path.dirname, glob.glob(os.path.join(glob.escape(entry), pattern)))
    find_spec("onnxray_absent")  # Python lists each folder of its path now, while it still may.


def _limit_files(libc: ctypes.CDLL, rules: list[tuple[str, int]]) -> bool:
    def call(number: int, *arguments: int | bytes | None) -> int:
        words = [ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments)]
        return int(libc.syscall(*words))

    abi = call(_CREATE_RULESET, None, 0, 1)
    if not _is_available(abi):
        return False
    handled = (1 << _RIGHT_COUNTS.get(abi, 16)) - 1
    request = struct.pack("QQQ", handled, 0, _SIGNAL_SCOPE if abi >= _SCOPES_ABI else 0)
    ruleset = call(_CREATE_RULESET, request, len(request), 0)
    if not _is_available(ruleset):
        return False
    for path, rights in rules:
        try:
            descriptor = os.open(path, os.O_PATH)
        except OSError:
            continue
        allowed = rights & handled & (-1 if os.path.isdir(path) else _OF_A_FILE)
        call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, descriptor), 0)
        if not path.startswith("/proc/"):  # There a rule is lost if the kernel forgets the file.
            os.close(descriptor)
    has_applied = _is_available(call(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)
    return has_applied


def _drop_capabilities(libc: ctypes.CDLL) -> bool:
    """Root keeps only its right to open other users' files, which Landlock bounds."""
    header, held = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    if not _is_available(libc.capget(header, held)):
        return False
    kept = held[0] & _CAP_DAC_OVERRIDE
    return _is_available(libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)))


def _deny_calls(libc: ctypes.CDLL) -> bool:
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    deny, allow = (answer, 0, 0, 0x50000 | errno.EACCES), (answer, 0, 0, 0x7FFF0000)
    machine = platform.machine()
    column = list(_ARCHITECTURES).index(machine)
    # A jump skips so many instructions if its test holds, and so many if not. The architecture is at offset 4.
    program = [(load, 0, 0, 4), (if_equal, 1, 0, _ARCHITECTURES[machine]), deny]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, _FIRST_X32_CALL), deny]
    for numbers in _DENIED_CALLS.values():
        for number in numbers[column]:
            program += [(if_equal, 0, 1, number), deny]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    request = struct.pack("HP", len(program), ctypes.addressof(code))
    return _is_available(
        libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(2), request, ctypes.c_ulong(0), ctypes.c_ulong(0))
    )
