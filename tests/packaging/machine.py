"""A Debian 13 to install packages in: the testbed's root, under an overlay in a private mount namespace."""

import subprocess
from pathlib import Path

CONFIG = "etc/pilot-broker/broker.toml"
UNIT = "usr/lib/systemd/system/pilot-broker.service"
_ENABLED = "etc/systemd/system/multi-user.target.wants/pilot-broker.service"
_STATE = ("var/lib/pilot-broker", "var/lib/pilot-broker-work")

_MOUNT = """
mount -t overlay overlay -o "lowerdir=$1,upperdir=upper,workdir=work" root
mount -t proc proc root/proc
mount --bind /tmp root/tmp
mkdir -p "root$2" root/run/systemd/system
mount --bind -o ro "$2" "root$2"
rm root/usr/sbin/policy-rc.d
mv root/usr/bin/systemctl root/usr/bin/systemctl.real
echo mounted
exec cat
"""
# No systemd runs there. What would go to it is recorded, and what works on files is done.
# A start fails on a bad configuration.
_SYSTEMCTL = """#!/bin/sh
case "$*" in
*enable* | *disable*) exec systemctl.real --root=/ "$@" ;;
*is-active*) ;;
show*) cat /systemctl.state ;;
*) echo "$*" >>/systemctl.log ;;
esac
[ "$1" != start ] || pilot-broker check >/dev/null 2>&1
"""


def run(*command, **options):
    """All that a command prints. It must succeed."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


class Machine:
    """It shares /tmp and the grid with the tests. `machine / path` is one of its files."""

    def __init__(self, folder, grid):
        for name in ("upper", "work", "root"):
            (folder / name).mkdir(parents=True)
        # A copy of the grid has no record of its packages.
        original = next(
            each for each in (grid.folder, *grid.folder.parents) if (each / "root/var/lib/dpkg").exists()
        )
        self._holder = subprocess.Popen(
            ["unshare", "--mount", "sh", "-ec", _MOUNT, "sh", original / "root", grid.folder],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"mounted\n"
        self.root = folder / "root"
        self.beside = ["nsenter", f"--target={self._holder.pid}", "--mount"]
        self.inside = [*self.beside, "chroot", self.root, "env", "-i", "PATH=/usr/sbin:/usr/bin"]
        (self / "usr/bin/systemctl").write_text(_SYSTEMCTL)
        (self / "usr/bin/systemctl").chmod(0o755)
        self.set_service("inactive")

    def __truediv__(self, path):
        return Path(f"/proc/{self._holder.pid}/root{self.root}", path)

    def close(self):
        self._holder.communicate()

    def run(self, *command):
        return run(*self.inside, *command, stdin=subprocess.DEVNULL)

    def set_service(self, state):
        (self / "systemctl.state").write_text(state)

    def systemctl_calls(self):
        """The verbs that systemd got since the last call."""
        (log := self / "systemctl.log").touch()
        verbs = [word for word in log.read_text().split() if not word.startswith(("-", "pilot-broker"))]
        log.unlink()
        return verbs

    def set_up_as_the_manual_says(self):
        """Checks a first install, and leaves a configuration and state of a site's own."""
        assert set(self.systemctl_calls()) == {"daemon-reload"}
        assert not self.is_enabled()
        assert self.run("stat", "-c", "%U %a", *_STATE) == "pilot-broker 700\n" * 2
        as_account = ("runuser", "-u", "pilot-broker", "--", "pilot-broker")
        assert "Back ends: 0" in self.run(*as_account, "check", "--live")
        self.run("sh", "-c", "umask 077; pilot-broker init htcondor")
        assert "entries: 1" in self.run(*as_account, "check")
        self.run("runuser", "-u", "pilot-broker", "--", "test", "-x", "/etc/pilot-broker/pilot.sh")
        for folder in _STATE:
            (self / folder / "kept").write_text("state")
        self.run("systemctl", "enable", "pilot-broker")

    def is_enabled(self):
        return (self / _ENABLED).is_symlink()

    def has_its_state(self):
        return self.run("cat", *(f"{folder}/kept" for folder in _STATE)) == "state" * 2
