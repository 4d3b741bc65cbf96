"""`check --live`: asks each issuer for tokens, and stores none."""

import asyncio
import time
from collections import defaultdict

from broker.backends.protocol import Finding
from broker.config.credentials import OAuthClient
from broker.config.effective import Config
from broker.model.units import format_duration
from broker.tokens import needs
from broker.tokens.issuer import SCOPES, Issuer, TokenError

_FIX = (
    "check credentials.oauth, and that the issuer allows this client the client_credentials grant, "
    f"the audience, and the scopes {' '.join(SCOPES)}"
)


async def findings(config: Config) -> list[Finding]:
    """One request for each OAuth client, with its first gateway's audience."""
    records, enabled = needs.configured(config)
    audiences: dict[OAuthClient, list[str]] = defaultdict(list)
    for path, record in records.items():
        if path in enabled:
            audiences[record.grant.client].append(record.grant.audience)
    return await asyncio.gather(*(_try(client, own[0]) for client, own in audiences.items()))


async def _try(client: OAuthClient, audience: str) -> Finding:
    subject = f"issuer {client.issuer}: token of {client.client_id} for {audience}"
    try:
        token = await Issuer(client).token(audience, time.time())
    except TokenError as error:
        return Finding(subject, str(error), _FIX)
    return Finding(f"{subject}, valid for {format_duration(token.lifetime)}")
