"""How many more pilots a client's requests call for at an entry."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from broker.model.requests import Request, added_up
from broker.policy.snapshot import ClientState, Snapshot
from broker.policy.stalls import Stalls


class Shortfall(NamedTuple):
    pilots: int
    met: str = "the request is met"  # The reason to give if all are granted.
    make_up: int = 0  # Wanted on top, in place of stalled pilots.
    make_up_at: Collection[str] = ()  # The sub-entries that may take those.
    by_request: Mapping[str, int] = {}  # By `Request.tag`; empty if no request has one.

    @property
    def wanted(self) -> int:
        return self.pilots + self.make_up


def effective_requests(snapshot: Snapshot, client: ClientState) -> Sequence[Request]:
    """The client's requests, adjusted so that they can be added up."""
    requests = client.requests
    if len(requests) < 2:
        return requests
    # An unusable credential stops only the request that brought it.
    usable = [not snapshot.credential_problem(each.credential_files) for each in requests]
    if any(each.idle and ok for each, ok in zip(requests, usable, strict=True)):
        requests = [each if ok else _asking_nothing(each) for each, ok in zip(requests, usable, strict=True)]
    return [_for_own_pilots(each, client) if each.tag else each for each in requests]


def _asking_nothing(request: Request) -> Request:
    return replace(request, idle=0, total=0, scitoken_file=None, proxy_file=None)


def _for_own_pilots(request: Request, client: ClientState) -> Request:
    """A tagged request's pilots serve no other, so neither its surplus nor its unused total is shared."""
    own = client.tagged(request.tag)
    total = None if request.total is None else max(request.total, own.total)
    idle = request.idle if total is None else min(request.idle, own.idle + total - own.total)
    return replace(request, idle=max(idle, own.idle), total=total)


def find_shortfall(requests: Sequence[Request], client: ClientState, stalls: Stalls) -> Shortfall:
    counts, (idle, total) = client.counts, added_up(requests)
    short = max(idle - counts.idle, 0)
    allowed = short + idle if total is None else max(total - counts.total, 0)
    if allowed < short:
        short, met = allowed, f"the request allows {total} pilots in all, and {counts.total} are alive"
    elif short:
        met = f"these pilots meet the request for {idle} idle"
    elif counts.in_doubt:
        met = f"of the {idle} idle pilots requested, {counts.idle - counts.in_doubt} are queued"
        met += f" and {counts.in_doubt} await their queue's word"
    else:
        met = f"{counts.idle} of the {idle} idle pilots requested are queued"
    if stalls.in_downtime:
        met += f"; a downtime stalls {sum(stalls.idle[name] for name in stalls.in_downtime)}"
    substitutes = _substitutes(requests, client, stalls) if stalls.starting else {}
    make_up = min(sum(substitutes.values()), allowed - short)
    by_request = _by_request(requests, client, substitutes) if short + make_up else {}
    return Shortfall(short, met, make_up, stalls.starting, by_request)


def _substitutes(requests: Sequence[Request], client: ClientState, stalls: Stalls) -> dict[str, int]:
    """By `Request.tag`: the pilots still wanted in place of stalled ones, up to the request's `idle`."""
    tags, found = dict.fromkeys(request.tag for request in requests), {}
    for tag in tags:
        places = [each for each in client.places if len(tags) == 1 or each.place.request == tag]
        own = client.counts if len(tags) == 1 else client.tagged(tag)
        stalled = sum(each.counts.idle for each in places if each.place.sub_entry in stalls.made_up_for())
        # An effective request's `idle` grows with its surplus, and so would with each substitute.
        asked, _ = added_up([each for each in client.requests if each.tag == tag])
        idle, total = added_up([each for each in requests if each.tag == tag])
        asked = min(asked, idle)
        most = asked + min(stalled, asked)
        if total is not None:
            most = min(most, own.idle + total - own.total)
        found[tag] = max(most - max(own.idle, asked), 0)
    return found


def _by_request(
    requests: Sequence[Request], client: ClientState, substitutes: Mapping[str, int]
) -> dict[str, int]:
    if not any(request.tag for request in requests):
        return {}
    short = Counter({request.tag: -client.tagged(request.tag).idle for request in requests})
    for request in requests:
        short[request.tag] += request.idle
    return +short + Counter(substitutes)
