"""What tests/kubelet.py has in place of a container runtime. Every image is this machine's own files.

A container has its own process and mount namespaces. It shares the machine's network and /tmp;
whatever else it writes outside its volumes is lost.
"""

import asyncio
import ctypes
import os
import shutil
import signal
import stat
import subprocess
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
DEVICES = {"null": 3, "zero": 5, "full": 7, "random": 8, "urandom": 9}
_NEW_MOUNTS, _NEW_PIDS, _NO_NEW_PRIVILEGES = 0x20000, 0x20000000, 38
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 4096, 16384, 1 << 18
_PIDFD_OPEN = 434
_libc = ctypes.CDLL(None, use_errno=True)


def _call(name, *arguments):
    if getattr(_libc, name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}{arguments}: {os.strerror(ctypes.get_errno())}")


def pidfd_open(pid):
    """The packages' Python is built for an older C library, and lacks `os.pidfd_open`."""
    descriptor = _libc.syscall(_PIDFD_OPEN, pid, 0)
    assert descriptor >= 0, os.strerror(ctypes.get_errno())
    return descriptor


def _mount(source, target, kind="", flags=0, options=""):
    _call("mount", *map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), options.encode())


def _make_read_only(target):
    _mount("", target, flags=_REMOUNT | _BIND | _READ_ONLY)


def _enter(folder, mounts, read_only):
    _call("unshare", _NEW_MOUNTS)
    _mount("", "/", flags=_RECURSIVE | _PRIVATE)
    _mount("tmpfs", folder, "tmpfs")
    root, upper, work = (folder / name for name in ("root", "upper", "work"))
    for each in (root, upper, work):
        each.mkdir()
    _mount("overlay", root, "overlay", options=f"lowerdir=/,upperdir={upper},workdir={work}")
    _mount("proc", root / "proc", "proc")
    _mount("tmpfs", root / "dev", "tmpfs", options="mode=755")
    for name, minor in DEVICES.items():
        os.mknod(root / "dev" / name, stat.S_IFCHR, os.makedev(1, minor))
        (root / "dev" / name).chmod(0o666)
    for name, target in {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}.items():
        (root / "dev" / name).symlink_to(f"/proc/self/fd{target}")
    # Opened first, so that links in a mount's path are followed inside the new root.
    mounts = [(os.open(source, os.O_PATH), Path(path), locked) for source, path, locked in mounts]
    os.chroot(root)
    os.chdir("/")
    for source, path, _ in sorted(mounts, key=lambda mount: mount[1].parts):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.mkdir() if stat.S_ISDIR(os.fstat(source).st_mode) else path.touch()
        _mount(f"/proc/self/fd/{source}", path, flags=_BIND)
    for path in [path for _, path, locked in mounts if locked] + ["/"] * read_only:
        _make_read_only(path)


class Container:
    """`mounts` has a source, a path and whether it is read-only, for each. With `pause`, another process is
    the first, as in a pod with `shareProcessNamespace`.
    """

    def __init__(self, folder, command, environment, mounts, *, directory, user, groups, read_only, pause):
        def prepare():
            try:
                os.umask(0o022)
                _enter(folder, [("/tmp", "/tmp", read_only), *mounts], read_only)
                Path(directory).mkdir(parents=True, exist_ok=True)
                os.chdir(directory)
                os.setgroups(groups)
                os.setgid(groups[0])
                os.setuid(user)
                _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
                for number in (
                    signal.SIGINT,
                    signal.SIGQUIT,
                    signal.SIGHUP,
                ):  # A shell may have ignored them.
                    signal.signal(number, signal.SIG_DFL)
            except OSError:
                traceback.print_exc()
                raise

        self.output = bytearray()
        self._pipe, write = os.pipe()
        os.fchown(write, user, groups[0])  # So that it can open /dev/stdout.
        own = os.open("/proc/self/ns/pid", os.O_RDONLY)
        _call("unshare", _NEW_PIDS)
        self._pause = None
        try:
            if pause:  # It reaps orphans by ignoring their ends.
                self._pause = subprocess.Popen(["env", "--ignore-signal=CHLD", "sleep", "infinity"])
            self._process = subprocess.Popen(
                command,
                env={"PATH": PATH} | environment,
                stdin=subprocess.DEVNULL,
                stdout=write,
                stderr=write,
                preexec_fn=prepare,
                start_new_session=True,
            )
        except BaseException:
            self._end_pause()
            os.close(self._pipe)
            raise
        finally:
            _call("setns", own, _NEW_PIDS)
            os.close(own)
            os.close(write)
        loop = asyncio.get_running_loop()
        self.exit_code = loop.create_future()
        self._ended = pidfd_open(self._process.pid)
        loop.add_reader(self._pipe, self._read)
        loop.add_reader(self._ended, self._finish)

    def _read(self):
        self.output += (data := os.read(self._pipe, 1 << 20))
        if not data:
            asyncio.get_running_loop().remove_reader(self._pipe)
        return data

    def _end_pause(self):
        if self._pause:
            self._pause.kill()
            self._pause.wait()

    def _finish(self):
        code = self._process.wait()
        self._end_pause()
        while self._read():  # No writer is left: the namespace has ended with its first process.
            pass
        asyncio.get_running_loop().remove_reader(self._ended)
        os.close(self._ended)
        os.close(self._pipe)
        self.exit_code.set_result(code if code >= 0 else 128 - code)

    def signal(self, number):
        """As in any container, a first process that has no handler for SIGTERM ignores it."""
        self._process.send_signal(number)


def write_files(folder, files, group):
    """Sets a volume's files, given as {path: (content, mode)}, at once and by links, as a kubelet does."""
    data = folder / "..data"
    old = data.resolve() if data.exists() else None
    new = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    new.chmod(0o755)
    for name, (content, mode) in files.items():
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        (new / name).write_bytes(content)
        (new / name).chmod(mode)
    if group is not None:
        for path in [new, *new.rglob("*")]:
            give_to_group(path, group, 0o440)
    (folder / "..data_tmp").symlink_to(new.name)
    (folder / "..data_tmp").rename(data)
    for path in new.iterdir():
        with suppress(FileExistsError):
            (folder / path.name).symlink_to(f"..data/{path.name}")
    for link in folder.iterdir():
        if not link.exists():
            link.unlink()
    if old:
        shutil.rmtree(old)


def give_to_group(path, group, mask):
    """What `fsGroup` does."""
    os.chown(path, -1, group)
    path.chmod(path.stat().st_mode | mask | (stat.S_ISGID | 0o110 if path.is_dir() else 0))
