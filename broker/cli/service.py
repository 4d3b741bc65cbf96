"""`install-service`: writes the files of deploy/ for an installed wheel. The packages carry their own."""

import os
import sys
import sysconfig
from pathlib import Path
from typing import Annotated

import typer

from broker.cli.common import fail, option, say

app = typer.Typer()

DEPLOY = Path(__file__).parent.parent / "deploy"  # A link in a checkout, and a copy in the wheel.
_COMMAND_IN_UNIT = "/opt/pilot-broker/bin/pilot-broker"
_PACKAGED_COMMAND = Path("/usr/lib/pilot-broker/bin/pilot-broker")
_HIDDEN_FROM_SERVICE = ("/home", "/root")
_SHARED = Path("usr/local/share/pilot-broker")


@app.command("install-service")
def install_service(
    root: Annotated[Path, option("--root DIR", "Write under this folder.")] = Path("/"),
) -> None:
    """Write the systemd unit and the account's file, with drop-ins, alerts, a dashboard and a Role."""
    command = Path(sysconfig.get_path("scripts"), "pilot-broker")
    if command == _PACKAGED_COMMAND:
        fail("The package has installed the service already. Its other files are in /usr/share/pilot-broker.")
    if not command.exists():
        fail(
            f"{command} does not exist. Install the wheel in a virtual environment, and run this from there."
        )
    os.umask(0o022)  # Prometheus and Grafana read their files under their own accounts.
    for name, text in _files(command).items():
        _write(root / name, text)
        say(f"Wrote {root / name}")
    needed = (command, Path(sys.executable).resolve())
    if hidden := [str(path) for path in needed if any(map(path.is_relative_to, _HIDDEN_FROM_SERVICE))]:
        say(
            f"WARNING The service cannot start, as it does not see {' or '.join(hidden)}. "
            "Make the environment under /opt, with a Python that is not under /home or /root.",
            err=True,
        )
    say("Next, run: systemd-sysusers && systemctl daemon-reload")


def _files(command: Path) -> dict[Path, str]:
    def read(name: str) -> str:
        return (DEPLOY / name).read_text(encoding="utf-8")

    in_unit = '"' + str(command).replace("%", "%%") + '"'
    unit = read("pilot-broker.service").replace(_COMMAND_IN_UNIT, in_unit)
    drop_ins = sorted(f"drop-ins/{path.name}" for path in DEPLOY.glob("drop-ins/*.conf"))
    return {
        Path("etc/systemd/system/pilot-broker.service"): unit,
        Path("etc/sysusers.d/pilot-broker.conf"): read("pilot-broker.sysusers"),
        **{
            _SHARED / name: read(name)
            for name in (*drop_ins, "prometheus-alerts.yml", "grafana-dashboard.json", "kubernetes.yaml")
        },
    }


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # A link, such as that of a masked unit, is replaced and not followed.
    path.write_text(text, encoding="utf-8")
