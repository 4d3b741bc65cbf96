"""What an import did not carry over, and why."""

from broker.glideinwms.importer.xml import TEXT, Element

_IN_WORK_DIR = "it stays in the main files that the factory staged"
_OWN_LOGS = "the broker has its own logs, metrics and dashboard"
_NO_PACING = "the broker makes one call for all of them, without pauses"
_NO_EFFECT = "it has no effect on the factory's pilots either"

# By the prefix of an XML path. The first match applies.
_REASONS = {
    "entry/config/release/": _NO_PACING,
    "entry/config/remove/": _NO_PACING,
    "entry/config/submit/@cluster_size": _NO_PACING,
    "entry/config/submit/@sleep": _NO_PACING,
    "entry/config/stale_age/@running": "the broker never removes a running pilot for its age",
    "entry/config/stale_age/@unclaimed": _NO_EFFECT,
    "entry/config/restrictions/@require_glidein_glexec_use": _NO_EFFECT,
    "entry/@schedd_name": _NO_EFFECT,
    "entry/@vm_": "cloud entries are not supported",
    "entry/@bosco_dir": "entries of the batch type are not supported",
    "entry/infosys_refs/": _NO_EFFECT,
    "entry/monitorgroups/": _OWN_LOGS,
    "entry/files/file/@type": _NO_EFFECT,
    "entry/files/file/@time": _NO_EFFECT,
    "submit/submit_attrs/": "the factory advertises global ones, but does not submit them",
    "submit/@base_log_dir": _OWN_LOGS,
    "submit/@base_client_log_dir": "pilots' output goes to the broker's state_dir",
    "log_retention/": _OWN_LOGS,
    "monitoring_collectors/": _IN_WORK_DIR,
    "monitor": _OWN_LOGS,
    "files/": _IN_WORK_DIR,
    "condor_tarballs/": _IN_WORK_DIR,
    "cvmfsexec_distro/": _IN_WORK_DIR,
    "stage/@use_symlink": _IN_WORK_DIR,
    "security/@remove_old_cred": "the broker deletes no credential's file",
    "security/@": "the broker uses the factory's RSA key as it is",
    "@recoverable_exitcodes": "the broker decides by the hold's reason; see `held`",
    "@advertise_pilot_accounting": "the broker's database keeps finished pilots; see `report`",
    "@advertise_": "the broker advertises once an interval",
    "@restart_": "systemd restarts the broker",
    "@entry_parallel_workers": "one process serves all entries",
}


class Notes:
    """Each sentence, with the entries or places that it is about."""

    def __init__(self) -> None:
        self.found: dict[str, dict[str, None]] = {}

    def add(self, sentence: str, about: str = "") -> None:
        self.found.setdefault(sentence, {}).update({about: None} if about else {})

    def add_unread(self, element: Element, prefix: str, about: str = "") -> None:
        """Report every attribute in this subtree that the import did not read."""
        for path, each in element.walk(prefix):
            unread = each.values.keys() - each.read - {"comment"}
            where = about or f"{each.file.name}:{each.line}"
            if TEXT in unread:
                self.add("Text between tags is not carried over: the factory ignores it too", where)
            for name in sorted(unread - {TEXT}):
                what = f"{path}@{name}"
                start = next((start for start in _REASONS if what.startswith(start)), "")
                subject = start.rstrip("/") if start.endswith("/") else what
                reason = _REASONS.get(start, "the importer does not know it; is it misspelt or repeated?")
                self.add(f"{subject} is not carried over: {reason}", where)
            each.read |= unread
