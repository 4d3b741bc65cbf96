"""The ads that the broker publishes for Frontends: its entries, and each client's pilot counts."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import version

from broker.config.effective import ANY_CLIENT, Config, Entry
from broker.config.fields import Scalar
from broker.config.glideinwms import Factory, Startup
from broker.demand.protocol import View
from broker.glideinwms.attrs import attrs_of
from broker.glideinwms.params import PARAM
from broker.glideinwms.staging import stage_of
from broker.model import scopes
from broker.model.pilots import State
from broker.model.requests import Request

Values = dict[str, Scalar]

_VERSION = f"pilot-broker {version('pilot-broker')}"
# A limit's key, the count that it caps, and the factory's names for the setting and for reaching it.
_LIMITS = (
    ("max_idle", "idle", "MaxIdle", "IdleGlideins"),
    ("max_total", "total", "MaxGlideins", "TotalGlideins"),
    ("max_held", "held", "MaxHeld", "HeldGlideins"),
)
# The broker does not tell the last three states apart, so they are always 0.
_STATES = ("Idle", "Running", "Held", "Wait", "Pending", "RunningCores", "StageIn", "IdleOther", "StageOut")
_COUNTERS = (*(f"Status{name}" for name in _STATES), "RequestedIdle", "RequestedMaxGlideins")


def offered(config: Config) -> Iterator[tuple[Entry, Startup, int]]:
    """The enabled entries whose pilot is glidein_startup.sh, each with its cores."""
    for entry in config.entries.values():
        if found := offer_of(entry):
            yield entry, *found


def offer_of(entry: Entry) -> tuple[Startup, int] | None:
    launch = next(iter(entry.sub_entries.values())).launch(ANY_CLIENT)
    pilot = launch.pilot if launch and entry.enabled else None
    if pilot and pilot.glideinwms and pilot.payload == "glideinwms":
        return pilot.glideinwms, pilot.cpus
    return None


def descriptions(config: Config, factory: Factory) -> dict[str, Values]:
    """Stage each entry's files, and return the attributes that change only with the configuration."""
    found = {}
    for entry, startup, _ in offered(config):
        attrs, proxy = attrs_of(factory, entry, startup), "grid_proxy" in startup.auth_method
        submit = getattr(next(iter(entry.sub_entries.values())).options, "submit", {})
        found[entry.name] = values = {
            **attrs.published,
            **{PARAM + name: value for name, value in attrs.parameters.items()},
            **{f"GlideinSubmit{key.replace('+', '_PLUS_')}": value for key, value in submit.items()},
            "GlideinAllowx509_Proxy": str(proxy),
            "GlideinRequirex509_Proxy": str(proxy),
            "GlideinRequireGlideinProxy": str(not proxy),
        }
        with suppress(OSError):  # The entry's first batch reports it.
            stage = stage_of(factory, entry.name, attrs, startup.files, entry.former_names)
            stage.write()
            values |= {
                "WebURL": factory.stage_url,
                "WebSignType": "sha1",
                "WebDescriptFile": stage.main.description,
                "WebDescriptSign": stage.main.sha1,
                "WebEntryDescriptFile": stage.entry.description,
                "WebEntryDescriptSign": stage.entry.sha1,
            }
    return found


def all_ads(
    view: View, factory: Factory, described: Mapping[str, Values], requests: Iterable[Request]
) -> Iterator[Mapping[str, Scalar]]:
    """The ads of an entry share its description, which is thus pickled for the worker only once."""
    name, instance = view.config.broker.name, factory.instance
    ours: Values = {"FactoryName": name, "GlideinName": instance, "SupportedSignTypes": "sha1,sha256"}
    yield _head("glidefactoryglobal", f"{instance}@{name}") | ours
    by_entry = defaultdict(list)
    for request in requests:
        by_entry[request.entry].append(request)
    for entry, _, cpus in offered(view.config):
        full_name, downtime = f"{entry.name}@{instance}@{name}", view.downtime(entry.name)
        groups = _counters(view, entry.name, cpus, by_entry[entry.name])
        total: Counter[str] = sum(groups.values(), Counter())
        state: Values = {
            "GLIDEIN_In_Downtime": downtime is not None,
            "GLIDEIN_Downtime_Comment": downtime or "",
            **{f"GlideinMonitorTotal{key}": total[key] for key in _COUNTERS},
            **dict(_limits(view, entry)),
        }
        shared = (state, described[entry.name])
        yield ChainMap(_head("glidefactory", full_name) | ours | {"EntryName": entry.name}, *shared)
        for group in groups.keys() - {""}:
            own: Values = {
                "ReqGlidein": full_name,
                "ReqFactoryName": name,
                "ReqGlideinName": instance,
                "ReqEntryName": entry.name,
                "ReqClientName": group,
                "ReqClientReqName": full_name,
                **{f"GlideinMonitor{key}": groups[group][key] for key in _COUNTERS},
            }
            yield ChainMap(_head("glidefactoryclient", f"{full_name}@{group}") | own, *shared)


def _head(kind: str, name: str) -> Values:
    return {"MyType": kind, "GlideinMyType": kind, "Name": name, "GlideinWMSVersion": _VERSION}


def _counters(view: View, entry: str, cpus: int, requests: Iterable[Request]) -> dict[str, Counter[str]]:
    """By FRONTEND.GROUP; pilots that no Frontend asked for are under the empty name."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for request in requests:
        counter = groups[request.tag.partition("/")[0]]
        counter.update(RequestedIdle=request.idle, RequestedMaxGlideins=request.total or 0)
    for place in view.places(entry):
        count = {state: len(view.pilots(place, state)) for state in State}
        unsent = view.unsent(place)
        groups[place.request.partition("/")[0]].update(
            StatusIdle=count[State.IDLE] + count[State.IN_DOUBT],
            StatusWait=unsent + count[State.IN_DOUBT],
            StatusPending=count[State.IDLE] - unsent,
            StatusRunning=count[State.RUNNING],
            StatusRunningCores=count[State.RUNNING] * cpus,
            StatusHeld=count[State.HELD],
        )
    return groups


def _limits(view: View, entry: Entry) -> Iterator[tuple[str, Scalar]]:
    scope = scopes.entry(entry.name)
    limits, counts = view.limits(scope), view.counts(scope)
    per_client = view.limits(scopes.entry_client(entry.name, ANY_CLIENT))
    for key, counted, setting, reached in _LIMITS:
        if (limit := getattr(per_client, key)) is not None:
            yield f"GlideinConfigDefaultPerFrontend{setting}", limit
        if (limit := getattr(limits, key)) is not None:
            yield f"GlideinConfigPerEntry{setting}", limit
            if (count := getattr(counts, counted)) >= limit:
                name = f"GlideinMonitorStatus_GlideFactoryLimit{reached}PerEntry"
                yield name, f"count={count}, limit={limit}"
