"""Random configurations, pilots, requests and controls, each made from a seed."""

import random
import zlib
from decimal import Decimal

from broker.model.controls import Closure, ClosureKind, Override
from broker.model.pilots import Place, State
from broker.model.requests import REST, Removal, Request

CLIENTS = "abc"
HIGHEST = {"max_idle": 30, "max_total": 60, "max_held": 4, "max_per_minute": 40, "max_per_hour": 90}


class FixedTies(random.Random):
    """Breaks ties by name, so that a result does not depend on what was drawn before it."""

    def shuffle(self, items):
        items.sort(key=lambda item: zlib.crc32(repr(item).encode()))

    def random(self):
        return 0.5


def configuration(rng, pools=True, highest=HIGHEST):
    """To follow the rig's HEAD."""

    def limits(chance, scale=1):
        keys = [key for key in highest if rng.random() < chance]
        return "{ " + ", ".join(f"{key} = {rng.randint(1, highest[key] * scale)}" for key in keys) + " }"

    text = f"""
        [backends.two]
        type = "htcondor"
        schedd = "two"
        limits = {limits(0.25, 3)}
        [groups.g]
        limits = {limits(0.25, 2)}
        [clients.a]
        weight = {rng.choice([1, 3])}
        limits = {limits(0.2, 2)}
        [clients.b]
        budget = {{ core_hours = {rng.choice([300, 900, 99999])}, period = "day" }}
    """
    for entry in "efgh"[: rng.randint(2, 4)]:
        text += f"""
            [entries.{entry}]
            backend = {rng.choice(['"one"', '"two"', *['["one", "two"]'] * pools])}
            selection = "{rng.choice(["depth-fill", "depth-fill", "glideinwms"])}"
            groups = {rng.choice([[], ["g"]])}
            limits = {limits(0.4)}
            client_limits = {limits(0.1)}
            pilot.cpus = {rng.choice([1, 1, 4])}
            stall_after = "{rng.choice(["2m", "never"])}"
            idle_lifetime = "{rng.choice(["5m", "never", "never"])}"
            excess_grace = "30s"
            held = {{ release_after = "1m", remove_after = "4m" }}
        """
        for sub in "stu"[: rng.randint(1, 3)]:
            enabled = str(rng.random() < 0.9).lower()
            text += f"sub_entries.{sub} = {{ enabled = {enabled}, limits = {limits(0.1)} }}\n"
    return text


def place(rng, config):
    entry = rng.choice(list(config.entries.values()))
    sub = rng.choice(list(entry.sub_entries.values()))
    return Place(rng.choice(sub.backends), entry.name, sub.name, rng.choice(CLIENTS))


def add_pilots(rng, config, world):
    """One batch that the broker did not send."""
    at, batch = place(rng, config), f"{rng.getrandbits(64):016x}"
    state = rng.choice([State.IDLE, State.IDLE, State.RUNNING, State.HELD])
    facts = {"reason": "no proxy", "passing": rng.random() < 0.7} if state is State.HELD else {}
    at_site = rng.random() < 0.2
    for _ in range(rng.randint(1, 5)):
        job = world.arrive(at, batch, None)
        if state is State.RUNNING:
            world.start(job)
        else:
            world.change(job, state=state, at_site=at_site, **facts)


def request(rng, entry, client):
    idle, total = rng.choice([0, 2, 9, 25]), rng.choice([None, None, 6, 30])
    removal = rng.choice([Removal.IDLE, Removal.IDLE, *Removal])
    return Request(REST, f"{client}/{entry}", client, entry, idle, total, removal=removal)


def control(rng, config, now):
    scope, until = rng.choice(config.scopes_of(place(rng, config))), rng.choice([None, now + 95])
    if rng.random() < 0.6:
        key = rng.choice(list(HIGHEST))
        return Override(scope, key, rng.choice([None, Decimal(rng.randint(0, 20))]), "ann", now, until)
    kind = rng.choice(list(ClosureKind))
    start = now + (rng.choice([0, 45]) if kind is ClosureKind.DOWNTIME else 0)
    return Closure(scope, kind, "ann", start, until, drain_ahead=start > now and rng.random() < 0.3)
