"""Turns a reading of a pool into requests and orders, in the light of the readings before it."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from broker.config.effective import Config
from broker.demand.pool import entries, learning
from broker.demand.pool.forecast import Forecast
from broker.demand.pool.messages import FreeSlot, JobGroup, Offer, Outlook, PoolDemand, PoolState
from broker.demand.pool.overflow import Overflow
from broker.demand.pool.packing import Availability, PilotId
from broker.demand.pool.pilots import News, PoolPilots
from broker.demand.pool.turns import Turns
from broker.demand.pool.waiting import WaitingJobs
from broker.demand.protocol import Room, View
from broker.model.orders import Order
from broker.model.requests import Notice, Reading, Request
from broker.model.slots import Learnt

Match = Callable[[Sequence[JobGroup], Sequence[FreeSlot], Sequence[Outlook]], Awaitable[PoolDemand]]

# Shares of an entry's lead time: the longer a pilot takes to replace, the longer it is kept through a lull.
_LINGER = 1 / 8  # An idle glidein.
_GRACE = 1 / 4  # A queued pilot.


class PoolHistory:
    def __init__(self, source: str, client: str, overflow_after: float | None) -> None:
        self.pilots = PoolPilots(client)
        self._source = source
        self._client = client
        self._overflow = Overflow(client, overflow_after)
        self._waiting = WaitingJobs()
        self._turns = Turns(self.pilots)
        self._learnt: dict[str, Learnt] = {}
        self._config: Config | None = None
        self._digests: dict[str, str] = {}  # Of each entry's settings in that configuration.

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
        lead_times = {entry: learnt.lead_time for entry, learnt in self._learnt.items()}
        forecast = Forecast(self.pilots.turnover.rate, lead_times, config.broker.interval)
        outlooks = {each.entry: self._outlook(view, each, rooms[each.entry], forecast) for each in offers}
        groups = list(self._waiting.weighed(groups, forecast, self.pilots.newest_unused(), now))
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
        if config is not self._config:
            self._config = config
            self._digests = {entry: entries.settings_digest(config, client, entry) for entry in names}
        learnt = self._learnt = {
            entry: learning.valid_for(view.learnt(entry, client), digest, now)
            for entry, digest in self._digests.items()
        }
        news = self.pilots.update(view, state.joined)
        for pilot in news.joined:
            if (entry := pilot.place.entry) in learnt:
                learnt[entry] = learning.with_lead_time(learnt[entry], max(now - pilot.ref.submitted, 0))
        for key, seen in state.new_slots.items():
            if new := self.pilots.live.get(key):
                new.is_learnt = True
                if (entry := new.place.entry) in learnt:
                    learnt[entry] = learning.with_slot(learnt[entry], seen, new.ref.submitted, now)
        return news

    def _outlook(self, view: View, offer: Offer, room: Room, forecast: Forecast) -> Outlook:
        now, config, client, entry = view.now, view.config, self._client, offer.entry
        learnt, pilots = self._learnt[entry], self.pilots.by_entry[entry]
        is_fresh = any(now - each.at < config.upkeep_of(entry).backoff.ceiling for each in learnt.slots)
        reports = all(pilot.glidein for _, pilot in entries.sub_entries(config, client, entry))
        return Outlook(
            offer,
            self._overflow.supply(view, offer, room, pilots, learnt.lead_time),
            entries.common_to_sub_entries(config, client, offer, learnt.slots),
            worth_a_look=not is_fresh and (reports or bool(learnt.slots)),
            starting=pilots.starting,
            soon_free=forecast.soon_free(
                entry, (each.in_pool for each in pilots.joined if each.in_pool), now
            ),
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
                if pilot.in_pool.payloads:
                    busy.append(slot._replace(entry=pilot.place.entry))
                else:
                    idle.append(slot._replace(entry=pilot.place.entry, availability=Availability.IDLE))
        return [*busy, *sorted(idle, key=lambda slot: slot.pilot or ())]

    def _dismissed(
        self, view: View, outlooks: Mapping[str, Outlook], needed: frozenset[PilotId]
    ) -> Iterator[PilotId]:
        def is_needed(entry: str, pilot: PilotId) -> bool:
            return pilot in needed or view.is_wanted_by_others(self._source, entry, self._client, pilot)

        for entry in outlooks:
            # It takes about an interval to see that a pilot is idle, and to tell it.
            linger = self._learnt[entry].lead_time * _LINGER - view.config.broker.interval
            yield from self.pilots.dismiss(entry, partial(is_needed, entry), linger, view.now)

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
                grace = round(max(self._learnt[entry].lead_time * _GRACE, view.config.broker.interval), 1)
                yield Request(self._source, entry, self._client, entry, idle + lagging, total, grace=grace)
