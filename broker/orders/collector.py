"""Keeps orders in a collector as master ads, the one kind besides slots that a glidein's token may send."""

import ctypes
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import htcondor2
from classad2 import ClassAd, ExprTree

from broker.backends.htcondor.classads import quote
from broker.model.orders import Destination, Order, Orders
from broker.model.text import digest
from broker.orders.protocol import LIFETIME, OrderError

Ad = Mapping[str, object]

# As in `Order`.
_ATTRIBUTES = ("RetireAt", "EndBy", "LeaveIfIdle", "MinCpus", "MinMemory", "MinGPUs", "SealedToken")
_FOR, _FROM, _SENT = "PilotOrderFor", "PilotOrderFrom", "PilotOrderSent"
_NO_ADDRESS = "<127.0.0.1:0>"  # `condor_reconfig -all` and its kin crash on a master that has none.
_TOKEN_DESCRIPTOR = 200
_PATIENCE = 5  # Seconds for which a collector may make no headway with what it was sent.


class OrderAds:
    def __init__(self, broker_name: str, destination: Destination, folder: Path) -> None:
        self._broker_name = broker_name
        self._destination = destination
        # Two clients may share a collector, and neither must withdraw the other's orders.
        self._from = f"{broker_name}/{digest(map(str, destination))}"
        # HTCondor takes tokens only from a folder. Through this link each worker finds just its own.
        folder.mkdir(0o700, exist_ok=True)
        with suppress(FileExistsError):
            (folder / "token").symlink_to(f"/proc/self/fd/{_TOKEN_DESCRIPTOR}")
        htcondor2.param["SEC_TOKEN_DIRECTORY"] = htcondor2.param["SEC_TOKEN_SYSTEM_DIRECTORY"] = str(folder)
        htcondor2.param["SEC_CLIENT_AUTHENTICATION_METHODS"] = "IDTOKENS"
        for feature in ("AUTHENTICATION", "ENCRYPTION", "INTEGRITY"):
            htcondor2.param[f"SEC_CLIENT_{feature}"] = "REQUIRED"

    def publish(self, orders: Orders) -> None:
        """Sends what the collector lacks or will soon drop, and withdraws the rest."""
        _load_token(self._destination.token_file)
        collector, wanted = htcondor2.Collector(self._destination.collector), {}
        for (backend, job_id), order in orders.items():
            pilot = f"{self._broker_name}/{backend}/{job_id}"
            wanted[f"order/{pilot}"] = {_FOR: pilot, **_attributes(order)}
        if not (wrong := self._differences(collector, wanted)):
            return
        self._send(collector, {name: wanted.get(name) for name in wrong})
        # An update has no reply, and a collector's own rules may drop it, so it is read back.
        pause, headway = 0.02, time.monotonic()
        while still_wrong := wrong & self._differences(collector, wanted):
            if still_wrong != wrong:
                wrong, headway = still_wrong, time.monotonic()
            elif time.monotonic() - headway > _PATIENCE:
                raise OrderError(f"it ignores {len(wrong)} changes; its COLLECTOR_REQUIREMENTS may bar them")
            time.sleep(pause := min(pause * 2, 1))

    def _differences(self, collector: htcondor2.Collector, wanted: Mapping[str, Ad]) -> set[str]:
        """The names of the ads to send or withdraw."""
        compared, now = (_FOR, *_ATTRIBUTES), time.time()
        ours = f"{_FROM} =?= {quote(self._from)}"
        try:
            ads = collector.query(htcondor2.AdType.Master, ours, ["Name", _SENT, *compared])
        except htcondor2.HTCondorException:
            raise OrderError("it cannot be reached, or does not accept the token") from None
        wrong = set(wanted)
        for ad in ads:
            name, sent = ad["Name"], ad.get(_SENT)
            fresh = isinstance(sent, int) and abs(now - sent) < LIFETIME / 3
            if fresh and {key: ad[key] for key in compared if key in ad} == wanted.get(name):
                wrong.discard(name)
            else:
                wrong.add(name)
        return wrong

    def _send(self, collector: htcondor2.Collector, changes: Mapping[str, Ad | None]) -> None:
        common = {"MyType": "DaemonMaster", "MyAddress": _NO_ADDRESS, "ClassAdLifetime": LIFETIME}
        common |= {_FROM: self._from, _SENT: int(time.time())}
        updates = [ClassAd({"Name": name, **common, **ad}) for name, ad in changes.items() if ad]
        withdrawals = [_withdrawal(name) for name, ad in changes.items() if not ad]
        try:
            for ads, command in ((updates, "UPDATE_MASTER_AD"), (withdrawals, "INVALIDATE_MASTER_ADS")):
                if ads:
                    collector.advertise(ads, command)
        except htcondor2.HTCondorException:
            raise OrderError("it takes no update; the token and its identity need ADVERTISE_MASTER") from None


def _attributes(order: Order) -> dict[str, object]:
    values = zip(_ATTRIBUTES, order, strict=True)
    return {name: int(value) if isinstance(value, float) else value for name, value in values if value}


def _withdrawal(name: str) -> ClassAd:
    only = ExprTree(f"TARGET.Name == {quote(name)}")
    return ClassAd({"MyType": "Query", "TargetType": "DaemonMaster", "Name": name, "Requirements": only})


def _load_token(path: Path) -> None:
    """Into a file in memory, as the glidein reads it. HTCondor is stricter about a file's mode and text."""
    try:
        lines = [line for line in path.read_bytes().splitlines() if not line.lstrip().startswith(b"#")]
    except OSError as error:
        raise OrderError(f"{path} cannot be read: {error.strerror}") from None
    if not (tokens := re.findall(rb"eyJ[A-Za-z0-9._=-]+", b"\n".join(lines))):
        raise OrderError(f"{path} holds no IDTOKEN in plain text")
    # The packages' Python is built for an older C library, and lacks `os.memfd_create`.
    with os.fdopen(ctypes.CDLL(None).memfd_create(b"token", 0), "wb") as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(b"\n".join([*tokens, b""]))
        os.dup2(file.fileno(), _TOKEN_DESCRIPTOR)
