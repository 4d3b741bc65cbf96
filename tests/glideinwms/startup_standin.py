#!/usr/bin/python3
"""Stands in for glidein_startup.sh on the testbed's node, and demands of the broker what that script does."""

import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

REQUIRED = "name entry web sign signentry descript descriptentry"
OPTIONAL = """v factory clientname clientgroup schedd proxy dir signtype submitcredid slotslayout cluster
    subcluster clientweb clientwebgroup clientsign clientsigntype clientsigngroup clientdescript
    clientdescriptgroup"""
ESCAPES = {"dot": ".", "colon": ":", "minus": "-", "nbsp": " "}
HERE = Path.cwd()


def rows(content):
    return [line.split(" \t") for line in content.decode().splitlines() if not line.startswith("#")]


def download(url, description, sha1):
    """Each file of a staged folder, as its row of the file list and its content."""

    def fetch(name, signed=True):
        content = urlopen(f"{url}/{name}").read()
        assert not signed or f"{hashlib.sha1(content).hexdigest()}  {name}\n".encode() in signature, name
        return content

    names = dict(rows(fetch(description, signed=False)))
    signature = fetch(names["signature"], signed=False)
    assert hashlib.sha1(signature).hexdigest() == sha1
    fetch(description)
    return [(row, fetch(row[1], signed=row[2] != "nocache")) for row in rows(fetch(names["file_list"]))]


def main(words):
    options, settings = {}, {"ERROR_GEN_PATH": "/bin/echo"}
    for option, value in zip(words[::2], words[1::2], strict=True):
        if option.startswith("-param_"):
            settings[option.removeprefix("-param_")] = re.sub(r"\.(\w+),", lambda m: ESCAPES[m[1]], value)
        else:
            options[option.removeprefix("-")] = value
    assert set(REQUIRED.split()) <= options.keys() <= {*REQUIRED.split(), *OPTIONAL.split()}
    assert options["signtype"] == "sha1" and options["cluster"].isdecimal()
    [token] = HERE.glob("credential_*.idtoken")

    download(options["web"], options["descript"], options["sign"])
    url = f"{options['web']}/entry_{options['entry']}"
    for row, content in download(url, options["descriptentry"], options["signentry"]):
        name, _, kind, _, _, _, attribute = row
        (HERE / name).write_bytes(content)
        settings[f"ENTRY_{attribute}"] = HERE / name
        if kind == "exec":
            (HERE / "settings").write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
            subprocess.run(["bash", name, "settings", "entry"], check=True)
    settings |= dict(rows(settings["ENTRY_CONSTS_FILE"].read_bytes()))
    exported = {name: how.split() for name, how in rows(settings["ENTRY_CONDOR_VARS_FILE"].read_bytes())}
    for_jobs = {name: settings[name] for name, how in exported.items() if how[5] == "+"}
    join(settings["GLIDEIN_Collector"], token, options["factory"], for_jobs)


def join(collector, token, factory, for_jobs):
    for name in ("log", "execute", "spool", "tokens"):
        (HERE / name).mkdir(mode=0o700)
    token.rename(HERE / "tokens" / token.name).chmod(0o600)
    environment = " ".join(f"{name}='{value}'" for name, value in for_jobs.items())
    (HERE / "condor_config").write_text(f"""
        RELEASE_DIR = /usr
        LIBEXEC = /usr/libexec/condor
        LOCAL_DIR = {HERE}
        LOCAL_CONFIG_DIR =
        DAEMON_LIST = MASTER STARTD
        MASTER_NAME = {factory}
        STARTD_NAME = {factory}
        COLLECTOR_HOST = {collector}
        NETWORK_INTERFACE = 127.0.0.1
        BIND_ALL_INTERFACES = false
        ENABLE_IPV6 = false
        USE_SHARED_PORT = false
        SEC_TOKEN_DIRECTORY = {HERE}/tokens
        SEC_TOKEN_SYSTEM_DIRECTORY = {HERE}/tokens
        SEC_PASSWORD_DIRECTORY = {HERE}/spool
        SEC_CLIENT_AUTHENTICATION_METHODS = IDTOKENS
        SEC_DEFAULT_AUTHENTICATION = REQUIRED
        SEC_USE_FAMILY_SESSION = false
        NUM_CPUS = 1
        RUNBENCHMARKS = false
        STARTD_DETECT_GPUS =
        BASE_CGROUP =
        MOUNT_UNDER_SCRATCH =
        MOUNT_PRIVATE_DEV_SHM = false
        PER_JOB_NAMESPACES = false
        GLIDEIN_Factory = "{factory}"
        STARTD_ATTRS = GLIDEIN_Factory
        START = TARGET.ForBroker =?= GLIDEIN_Factory
        STARTER_JOB_ENVIRONMENT = "{environment}"
    """)
    os.execve("/usr/sbin/condor_master", ["condor_master", "-f"], {"CONDOR_CONFIG": f"{HERE}/condor_config"})


if __name__ == "__main__":
    main(sys.argv[1:])
