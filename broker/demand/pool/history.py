"""Turns a reading of a pool into requests and orders, in the light of the readings before it."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from broker.demand.pool import entries, learning
from broker.demand.pool.messages import FreeSlot, JobGroup, Offer, Outlook, PoolDemand, PoolState
from broker.demand.pool.packing import PilotId
from broker.demand.pool.pilots import Followed, News, PoolPilots
from broker.demand.pool.turns import Turns
from broker.demand.pool.waiting import WaitingJobs
from broker.demand.protocol import Room, View
from broker.model.orders import Order
from broker.model.requests import Notice, Reading, Request
from broker.model.slots import Learnt

Match = Callable[[Sequence[JobGroup], Sequence[FreeSlot], Sequence[Outlook]], Awaitable[PoolDemand]]

_AWAITED_INTERVALS = 10  # For which an entry that cannot be listed keeps its jobs from worse entries.


class PoolHistory:
    def __init__(self, source: str, client: str, overflow_after: float | None) -> None:
        self.pilots = PoolPilots(client)
        self._source = source
        self._client = client
        self._overflow_after = overflow_after
        self._waiting = WaitingJobs()
        self._turns = Turns(self.pilots)
        self._learnt: dict[str, Learnt] = {}
        self._unlisted_since: dict[str, float] = {}

    async def read(
        self, view: View, offers: Sequence[Offer], state: PoolState, groups: Sequence[JobGroup], match: Match
    ) -> Reading:
        now, config, client = view.now, view.config, self._client
        rooms = {offer.entry: view.room(offer.entry, client) for offer in offers}
        news = self._learn(view, rooms, state)
        self._waiting.update(groups, self.pilots.payloads, now)
        for pilot in news.first_payload:
            self._waiting.got_payload(pilot)
        for empty in news.empty:
            # At a closed entry, operators may have sent the pilot away.
            if (entry := empty.place.entry) in rooms and not rooms[entry].closed:
                self._waiting.left_empty(empty, config.upkeep_of(entry).backoff, now)
        outlooks = {offer.entry: self._outlook(view, offer, rooms[offer.entry]) for offer in offers}
        groups = list(self._waiting.weighed(groups, self._lead_time, now))
        wanted = await match(groups, self._free_slots(state.free), list(outlooks.values()))
        self._waiting.packed(groups, wanted.groups)
        self._turns.update(list(self._waiting.by_key.values()), outlooks, rooms, config, now)

        needed = frozenset(pilot for group in wanted.groups for pilot in group.placement.pilots)
        orders = dict.fromkeys(self._dismissed(view, outlooks, needed), Order(leave_if_idle=True))
        notices = [Notice(text, client) for text in wanted.unmatched]
        notices += [Notice(text, client, entry) for entry, text in self._waiting.notices(now)]
        if turn := self._turns.current:
            orders |= turn.orders
            notices.append(Notice(turn.text, client, turn.entry))
        in_pool = [(pilot, pilot.in_pool) for pilot in self.pilots.live.values() if pilot.in_pool]
        return Reading(
            list(self._requests(view, outlooks, wanted.pilots)),
            notices,
            frozenset((pilot.ref.batch, pilot.ref.job_id) for pilot, _ in in_pool),
            work={pilot.id: shown.work for pilot, shown in in_pool if shown.work},
            orders=orders,
            needed=needed,
            learnt={(entry, client): learnt for entry, learnt in self._learnt.items()},
        )

    def _learn(self, view: View, names: Iterable[str], state: PoolState) -> News:
        now, config, client = view.now, view.config, self._client
        learnt = self._learnt = {
            entry: learning.valid_for(
                view.learnt(entry, client), entries.settings_digest(config, client, entry), now
            )
            for entry in names
        }
        news = self.pilots.update(view, state.joined, {entry: self._horizon(view, entry) for entry in learnt})
        for pilot in news.joined:
            if (entry := pilot.place.entry) in learnt:
                learnt[entry] = learning.with_lead_time(learnt[entry], max(now - pilot.ref.submitted, 0))
        for key, seen in state.new_slots.items():
            if new := self.pilots.live.get(key):
                new.is_learnt = True
                if (entry := new.place.entry) in learnt:
                    learnt[entry] = learning.with_slot(learnt[entry], seen, new.ref.submitted, now)
        return news

    def _lead_time(self, entry: str) -> float:
        return self._learnt[entry].lead_time if entry in self._learnt else 0

    def _horizon(self, view: View, entry: str) -> float:
        """How far ahead it pays to look: until a new pilot could come, or an idle one would leave anyway."""
        pilots = (pilot for _, pilot in entries.sub_entries(view.config, self._client, entry))
        timeouts = (pilot.glidein.idle_timeout for pilot in pilots if pilot.glidein)
        return max(min([self._lead_time(entry), *timeouts]), view.config.broker.interval)

    def _outlook(self, view: View, offer: Offer, room: Room) -> Outlook:
        now, config, client, entry = view.now, view.config, self._client, offer.entry
        learnt, pilots = self._learnt[entry], self.pilots.by_entry[entry]
        patience = entries.patience(config, entry, self._overflow_after)
        supply = entries.supply(config, client, offer, room, pilots, learnt.lead_time, patience)
        if not room.closed or room.closed.code != "unlisted":
            self._unlisted_since.pop(entry, None)
        elif now - self._unlisted_since.setdefault(entry, now) < _AWAITED_INTERVALS * config.broker.interval:
            supply = entries.awaited(supply)
        is_fresh = any(now - each.at < config.upkeep_of(entry).backoff.ceiling for each in learnt.slots)
        reports = all(pilot.glidein for _, pilot in entries.sub_entries(config, client, entry))
        return Outlook(
            offer,
            supply,
            entries.common_to_sub_entries(config, client, offer, learnt.slots),
            worth_a_look=not is_fresh and (reports or bool(learnt.slots)),
            starting=pilots.starting,
            soon_free=self.pilots.soon_free(entry, now + learnt.lead_time) if learnt.lead_time else {},
        )

    def _free_slots(self, slots: Sequence[FreeSlot]) -> list[FreeSlot]:
        """The client's idle pilots come last, so that those which are not needed can leave."""
        busy: list[FreeSlot] = []
        idle: list[FreeSlot] = []
        for slot in slots:
            if slot.pilot is None:
                busy.append(slot)
            # The collector goes on listing the slot of a pilot that was killed.
            elif (pilot := self.pilots.live.get(slot.pilot)) and pilot.in_pool:
                (busy if pilot.in_pool.payloads else idle).append(slot._replace(entry=pilot.place.entry))
        return [*busy, *sorted(idle, key=lambda slot: slot.pilot or ())]

    def _dismissed(
        self, view: View, outlooks: Mapping[str, Outlook], needed: frozenset[PilotId]
    ) -> Iterator[PilotId]:
        def wanted_elsewhere(entry: str, pilot: Followed) -> bool:
            return view.is_wanted_by_others(self._source, entry, self._client, pilot.id)

        for entry in outlooks:
            yield from self.pilots.dismiss(entry, needed, partial(wanted_elsewhere, entry), view)

    def _requests(
        self, view: View, outlooks: Mapping[str, Outlook], wanted: Mapping[str, int]
    ) -> Iterator[Request]:
        turn = self._turns.current
        for entry, outlook in outlooks.items():
            supply, lagging, idle = outlook.supply, self.pilots.by_entry[entry].lagging, wanted.get(entry, 0)
            if turn and turn.scope in supply.scopes and entry != turn.entry:
                idle = min(idle, supply.queued)
            if idle or lagging or supply.queued:
                # Without `total`, a pilot that starts before the next reading would be replaced.
                total = idle + supply.started + min(supply.overdue, idle)
                # A place in a long queue is worth keeping through a short lull; in a short one it is not.
                grace = round(max(self._lead_time(entry) / 4, view.config.broker.interval), 1)
                yield Request(self._source, entry, self._client, entry, idle + lagging, total, grace=grace)
