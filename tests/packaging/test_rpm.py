import pytest

from tests.packaging.machine import CONFIG, UNIT, run

pytestmark = pytest.mark.timeout(1800)  # The first test waits for the build.

# An earlier release with another default configuration and no other file.
EARLIER = """
Name: pilot-broker
Version: 0
Release: 1
Summary: An earlier release
License: Apache-2.0
%description
%install
mkdir -p %{buildroot}/etc/pilot-broker
echo '# another default' >%{buildroot}/etc/pilot-broker/broker.toml
%files
%config(noreplace) /etc/pilot-broker/broker.toml
"""


@pytest.fixture
def rpm(dist, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # Debian's rpm makes its database there.
    [path] = dist.glob("*.rpm")
    return path


def test_the_rpm_has_the_files_of_the_deb_and_needs_only_what_el9_has(rpm, dist):
    def query(*options):
        return run("rpm", "--query", "--package", *options, rpm).splitlines()

    assert "digests OK" in run("rpm", "--checksig", rpm)
    files = [
        line.split(" ", 2) for line in query("--qf", "[%{FILEMODES:perms} %{FILEUSERNAME} %{FILENAMES}\n]")
    ]
    in_deb = [line.split(maxsplit=5) for line in run("dpkg-deb", "-c", *dist.glob("*.deb")).splitlines()]
    assert {(mode, path) for mode, _, path in files if mode[0] == "-"} == {
        (line[0], line[5][1:]) for line in in_deb if line[0][0] == "-"
    }
    assert {owner for _, owner, _ in files} == {"root"}
    assert {mode for mode, _, _ in files} == {"-rw-r--r--", "-rwxr-xr-x", "drwxr-xr-x", "lrwxrwxrwx"}
    assert f"cn /{CONFIG}" in query("--qf", "[%{FILEFLAGS:fflags} %{FILENAMES}\n]")
    assert all(line.startswith(("pilot-broker", "config(")) for line in query("--provides"))
    assert {line for line in query("--requires") if not line.startswith(("rpmlib(", "config("))} == {
        *("/bin/sh", "ca-certificates", "coreutils", "glibc >= 2.34"),
        *("libgcc", "libstdc++ >= 11", "systemd", "util-linux"),
    }


def test_the_rpm_is_installed_removed_and_upgraded_with_its_state_and_configuration_kept(
    rpm, machine, tmp_path
):
    def manage(*arguments):
        # The machine's own libraries are Debian's, of which rpm has no record.
        return run(*machine.beside, "rpm", "--root", machine.root, "--nodeps", *arguments)

    manage("--install", rpm)
    machine.set_up_as_the_manual_says()
    edited = (machine / CONFIG).read_text()
    assert manage("--verify", "pilot-broker", "--noconfig") == ""

    manage("--erase", "pilot-broker")
    assert machine.systemctl_calls() == ["stop", "daemon-reload"]
    assert machine.has_its_state() and not machine.is_enabled()
    assert not (machine / "usr/lib/pilot-broker").exists()
    (machine / f"{CONFIG}.rpmsave").rename(machine / CONFIG)

    # A site that has its file and its unit from a wheel, and runs that service.
    machine.set_service("active")
    (machine / "etc/systemd/system/pilot-broker.service").touch()
    assert "is used in place of" in manage("--install", rpm)
    assert machine.systemctl_calls() == ["daemon-reload"]

    (tmp_path / "earlier.spec").write_text(EARLIER)
    run("rpmbuild", "-bb", "--define", f"_topdir {tmp_path / 'earlier'}", tmp_path / "earlier.spec")
    manage("--upgrade", "--oldpackage", *tmp_path.glob("earlier/RPMS/*/*.rpm"))
    assert machine.systemctl_calls() == []
    assert not (machine / UNIT).exists() and not (machine / "usr/lib/pilot-broker").exists()

    edited += "no_such_key = 1\n"
    (machine / CONFIG).write_text(edited)
    assert "did not start again" in manage("--upgrade", rpm)
    assert machine.systemctl_calls() == ["stop", "daemon-reload", "start"]
    assert (machine / CONFIG).read_text() == edited
    assert machine.has_its_state()
