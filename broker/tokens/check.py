"""`check --live`: asks each issuer for tokens, and stores none."""

import asyncio
import time
from collections import defaultdict, deque

from broker.backends.protocol import Finding
from broker.config.credentials import OAuthClient
from broker.config.effective import Config
from broker.model.text import listed
from broker.model.units import format_duration
from broker.tokens import needs
from broker.tokens.issuer import AT_ONCE, SCOPES, AudienceError, Issuer, TokenError

_FIX = (
    "check credentials.oauth, and that the issuer allows this client the client_credentials grant, "
    f"the audience, and the scopes {' '.join(SCOPES)}"
)


async def findings(config: Config) -> list[Finding]:
    """One request for each token that the daemon would keep."""
    records, enabled = needs.configured(config)
    audiences: dict[OAuthClient, list[str]] = defaultdict(list)
    for path, record in records.items():
        if path in enabled:
            audiences[record.grant.client].append(record.grant.audience)
    found = await asyncio.gather(*(_try(client, own) for client, own in audiences.items()))
    return [finding for own in found for finding in own]


async def _try(client: OAuthClient, audiences: list[str]) -> list[Finding]:
    """One finding for each outcome. A failure that would meet every audience ends the requests."""
    issuer, waiting, lifetimes = Issuer(client), deque(audiences), []
    by_problem: dict[str | None, list[str]] = defaultdict(list)

    async def ask_next() -> None:
        audience = waiting.popleft()
        try:
            lifetimes.append((await issuer.token(audience, time.time())).lifetime)
            by_problem[None].append(audience)
        except TokenError as error:
            by_problem[str(error)].append(audience)
            if not isinstance(error, AudienceError):
                waiting.clear()

    async def work() -> None:
        while waiting:
            await ask_next()

    await ask_next()
    await asyncio.gather(*(work() for _ in range(AT_ONCE)))
    subject = f"issuer {client.issuer}: tokens of {client.client_id} for"
    return [
        Finding(f"{subject} {listed(sorted(own))}", problem, _FIX)
        if problem
        else Finding(f"{subject} {listed(sorted(own))}, valid for {format_duration(min(lifetimes))}")
        for problem, own in by_problem.items()
    ]
