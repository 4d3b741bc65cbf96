"""A batch's submit description, and the checks of what HTCondor cannot pass on."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pydantic import Field

from broker.backends.htcondor import arc
from broker.backends.htcondor.ads import TAGS
from broker.backends.htcondor.shape import shape_keys
from broker.backends.protocol import BROKERS_ACCOUNT, Batch
from broker.config.fields import Scalar, Table

GRID_TYPES = ("condor", "arc", "batch")
_BATCH_ALIASES = ("slurm", "pbs", "lsf", "sge")
_BATCH_SYSTEMS = (*_BATCH_ALIASES, "condor")
_OTHER_GRID_TYPES = ("ec2", "gce", "azure")

_HOST = re.compile(r"<?(?:\w+://)?(?:[^@/]*@)?(\[[^]]+]|[^:/]+)")
_KEY = re.compile(r"(\+|my\.)?([a-z_]\w*)", re.ASCII | re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")  # A tab is fine.
_NOT_IN_TAG = re.compile(r'[\x00-\x1f\x7f"\\$]')
_NOT_IN_PATH = re.compile(r'[\x00-\x1f\x7f"\\$,]|\s$')
# On the way to a `batch` site a shell reads these, and a backquote or backslash crashes the gridmanager.
_NOT_IN_BATCH_ARGUMENT = re.compile(r"[$&()`\\|<>]")
# ARC's job script has a shell expand `$` and backquotes, and a tab anywhere crashes the gridmanager.
_NOT_IN_ARC_VALUE = re.compile(r"\t")
_NOT_IN_ARC_ARGUMENT = re.compile(r"[\t$`]")
# Both types put a path into a shell script. With ARC, a space crashes the gridmanager and `;` cuts the name.
_NOT_IN_SITE_PATH = re.compile(r"[^\w/.@+=:-]")
_IDENTITY = "it says whose a pilot is"
_JOB_ID = "a pilot's id is made from it"
_COUNT = "the broker alone decides how many pilots are queued"
_RESERVED = {
    **dict.fromkeys(map(str.lower, (*TAGS, "GlideinFactory", "Owner", "User")), _IDENTITY),
    **dict.fromkeys(("submitterglobaljobid", "glideinfrontendname"), _IDENTITY),
    **dict.fromkeys(("cluster", "clusterid", "process", "procid"), _JOB_ID),
    **dict.fromkeys(("maxmaterialize", "maxidle", "materializemaxidle"), _COUNT),
    **dict.fromkeys(("jobmaterializelimit", "jobmaterializemaxidle"), _COUNT),
}


class HTCondorOptions(Table):
    grid_resource: str | None = Field(None, min_length=1)  # None means a vanilla job.
    submit: dict[str, Scalar] = Field(default_factory=dict)

    @property
    def behind_ce(self) -> bool:
        """A CE reports its jobs to grid accounting by itself."""
        return grid_type_of(self) in ("condor", "arc")


def describe(batch: Batch[HTCondorOptions], broker_name: str, log_dir: Path) -> dict[str, str]:
    """The generated submit keys, overridden by the operator's."""
    own = _operators_keys(batch.options)
    if grid_type_of(batch.options) == "arc":
        own = arc.unquoted(own)
    replaced = {_canonical(key) for key in own}
    generated = _generated(batch, log_dir)
    description = {key: value for key, value in generated.items() if _canonical(key) not in replaced} | own
    for key, value in own.items():
        # A pilot depends on its files and its id, so these two are added to, not replaced.
        if key.lower() == "transfer_input_files" and batch.files:
            description[key] = ",".join(filter(None, (generated["transfer_input_files"], value)))
        elif key.lower() == "environment":
            ours = generated["environment"]
            description[key] = (
                f"{ours[:-1]} {value[1:]}" if value.startswith('"') else f"{ours[1:-1]};{value}"
            )
    return description | {f"MY.{name}": f'"{value}"' for name, value in _tags(batch, broker_name).items()}


def local_files(batch: Batch[HTCondorOptions]) -> list[Path]:
    """Those that the schedd sends from this machine. An operator's keys may name a program at the site."""
    own = {_canonical(key): value.lower() for key, value in _operators_keys(batch.options).items()}
    elsewhere = "executable" in own or own.get("transferexecutable", "true") != "true"
    return [*batch.files] if elsewhere else [batch.executable, *batch.files]


def cancelled_defaults(options: HTCondorOptions, description: Mapping[str, str]) -> dict[str, str]:
    """Where no memory is asked for, the bindings fill in 128 MB, which ARC takes for the pilot's request."""
    unasked = grid_type_of(options) == "arc" and "requestmemory" not in map(_canonical, description)
    return {"request_memory": "undefined"} if unasked else {}


def grid_resource(options: HTCondorOptions) -> list[str]:
    """As words; none for a vanilla job."""
    own = {_canonical(key): value.strip('"') for key, value in _operators_keys(options).items()}
    return own.get("gridresource", options.grid_resource or "").split()


def hosts(options: HTCondorOptions) -> list[str]:
    """From `condor SCHEDD COLLECTOR`, `arc HOST_OR_URL` or `batch SYSTEM [OPTIONS] [USER@]HOST`."""
    words = _logins(options) if grid_type_of(options) == "batch" else grid_resource(options)[1:]
    found = (_HOST.match(word) for word in words)
    return list(dict.fromkeys(match[1].strip("[]").lower() for match in found if match))


def _logins(options: HTCondorOptions) -> list[str]:
    """The `[USER@]HOST` of a `batch` site, if it has one."""
    words = grid_resource(options)[1:]
    return [word for word in words if word not in _BATCH_SYSTEMS and not re.search("^-|/", word)]


def account(options: HTCondorOptions) -> str | None:
    """A vanilla or `batch` job may run as its owner or login. At a CE, the credential decides."""
    if grid_type_of(options) not in (None, "batch"):
        return None
    return next(reversed(_logins(options)), BROKERS_ACCOUNT)


def grid_type_of(options: HTCondorOptions) -> str | None:
    word = next(iter(grid_resource(options)), "").lower()
    return "batch" if word in _BATCH_ALIASES else word or None


def _canonical(key: str) -> str:
    """The same for `request_cpus`, `RequestCpus`, `+RequestCpus` and `MY.requestcpus`."""
    return key.lower().removeprefix("+").removeprefix("my.").replace("_", "")


def _operators_keys(options: HTCondorOptions) -> dict[str, str]:
    """Of two spellings of one key, the later is from the more specific layer, and wins."""
    keys = {}
    for key, value in options.submit.items():
        key = f"MY.{key[1:]}" if key.startswith("+") else key
        keys[key.lower()] = key, str(value).lower() if isinstance(value, bool) else str(value).strip()
    return dict(keys.values())


def _tags(batch: Batch[HTCondorOptions], broker_name: str) -> dict[str, str]:
    place = batch.place
    values = (place.entry, place.sub_entry, place.client, batch.id, place.request)
    own = {tag: value for tag, value in zip(TAGS, values, strict=True) if value}
    return {"GlideinFactory": broker_name, **own, **batch.tags}


def _generated(batch: Batch[HTCondorOptions], log_dir: Path) -> dict[str, str]:
    grid_type = grid_type_of(batch.options)
    files = ",".join(map(str, batch.files))
    token, proxy = batch.credentials.scitoken_file, batch.credentials.proxy_file
    job_id = "$(ClusterId).$(ProcId)"
    optional = {
        "grid_resource": batch.options.grid_resource,
        "MY.Arguments": _arguments(batch.pilot.arguments),
        "transfer_input_files": files,
        "encrypt_input_files": files,
        "MY.ScitokensFile": token and f'"{token}"',
        "x509userproxy": proxy,
        "hold": batch.held and "true",
    }
    return {
        "universe": "grid" if grid_type else "vanilla",
        "executable": str(batch.executable),
        "environment": f'"PILOT_JOB_ID={job_id}"',
        "initialdir": str(log_dir),
        "output": str(log_dir / f"{job_id}.out"),
        "error": str(log_dir / f"{job_id}.err"),
        "should_transfer_files": "YES",
        "when_to_transfer_output": "ON_EXIT",
        "MY.TransferOutput": '""',  # Otherwise every file that a pilot leaves comes back.
        "notification": "never",
        **{key: str(value) for key, value in optional.items() if value},
        **shape_keys(batch.pilot, grid_type),
    }


def _arguments(arguments: Sequence[str]) -> str:
    """The value of `MY.Arguments`. The submit key `arguments` cannot pass `$$(x)` in any spelling.

    A quote after each `$` also keeps HTCondor from seeing a macro.
    """
    words = [
        re.sub(r"[\s'$]+", lambda run: "'" + run[0].replace("'", "''") + "'", argument) or "''"
        for argument in arguments
    ]
    return '"' + " ".join(words).replace('"', '\\"') + '"' if words else ""


def problems(batch: Batch[HTCondorOptions], broker_name: str, log_dir: Path) -> Iterator[str]:
    options, grid_type = batch.options, grid_type_of(batch.options)
    yield from _key_problems({"grid_resource": options.grid_resource or ""})
    yield from _key_problems({key: str(value).strip() for key, value in options.submit.items()})
    words = grid_resource(options)
    if grid_type not in (None, *GRID_TYPES, *_OTHER_GRID_TYPES):
        yield f"grid_resource starts with {words[0]!r}: use one of {', '.join(GRID_TYPES)}"
    elif grid_type == "condor" and len(words) < 3:
        yield 'grid_resource needs a schedd and its collector: "condor ce.example.org ce.example.org:9619"'
    elif len(words) == 1 and words[0].lower() in GRID_TYPES:
        yield f'grid_resource needs more than {words[0]!r}: "arc ce.example.org" or "batch slurm"'
    elif options.grid_resource and not words:
        yield "grid_resource is blank: leave it out for a vanilla job"
    if grid_type == "arc":
        yield from arc.problems(_operators_keys(options))
    if grid_type == "batch" and batch.credentials.proxy_file and not hosts(options):
        yield "HTCondor deletes proxy_file when a pilot ends at this machine's batch system: leave it out"

    paths = (batch.executable, log_dir, *batch.files, *batch.credentials.model_dump().values())
    in_argument, in_path, in_value = {
        "batch": ([_NOT_IN_BATCH_ARGUMENT], [_NOT_IN_SITE_PATH], []),
        "arc": ([_NOT_IN_ARC_ARGUMENT], [_NOT_IN_SITE_PATH], [_NOT_IN_ARC_VALUE]),
    }.get(grid_type or "", ([], [], []))
    for kind, texts, patterns in (
        ("name", _tags(batch, broker_name).values(), [_NOT_IN_TAG]),
        ("argument", batch.pilot.arguments, [_CONTROL, *in_argument]),
        ("path", [str(path) for path in paths if path], [_NOT_IN_PATH, *in_path]),
        ("submit value", _operators_keys(options).values(), in_value),
    ):
        for text in texts:
            if found := next(filter(None, (pattern.search(text) for pattern in patterns)), None):
                job = f"a job of grid type {grid_type}" if grid_type else "a job"
                yield f"HTCondor cannot pass {found[0]!r} to {job}, and the {kind} {text!r} has it"


def _key_problems(keys: Mapping[str, str]) -> Iterator[str]:
    for key, value in keys.items():
        if not _KEY.fullmatch(key):
            yield f"{key!r} is not a submit key: use letters, digits and _, after an optional + or MY."
        elif why := _COUNT if key.lower() == "queue" else _RESERVED.get(_canonical(key)):
            yield f"the submit key {key} may not be set: {why}"
        elif _CONTROL.search(value) or value.endswith("\\"):
            yield f"the value of {key} must be one line, and may not end with a backslash"
