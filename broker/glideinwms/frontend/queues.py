"""Asks a schedd which credential files its pilots name. Runs only in a worker process."""

import htcondor2

from broker.backends.htcondor.description import HTCondorOptions, hosts
from broker.backends.htcondor.schedd import Schedd
from broker.glideinwms.frontend.files import Queued, names_in

# The first three are for the broker's grid types. A factory's `batch`, `ec2` and `gce` pilots use the others.
_FILES = (
    *("ScitokensFile", "TransferInput", "x509userproxy", "GridResource"),
    *("EC2AccessKeyId", "EC2SecretAccessKey", "EC2UserDataFile", "GceAuthFile", "GceMetadataFile"),
)
_TAGS = (
    *("GlideinFactory", "GlideinEntryName", "GlideinFrontendName"),
    *("GlideinClient", "GlideinCredentialIdentifier"),
)


class QueueReader(Schedd):
    def queued(self) -> list[Queued]:
        """Of every factory's pilots, in any state: another one may use the same folders."""
        groups = self.retrying(
            lambda: self._client.query(
                "GlideinFactory isnt undefined", [*_TAGS, *_FILES], opts=htcondor2.QueryOpt.GroupBy
            )
        )
        found = []
        for ad in groups:
            factory, entry, client, group, credential_id = (str(ad.get(name, "")) for name in _TAGS)
            files = [names_in(str(ad.get(name, ""))) for name in _FILES]
            scitokens, inputs, proxies = files[:3]
            found.append(
                Queued(
                    *(factory, entry, client, group, credential_id),
                    hosts=hosts(
                        HTCondorOptions.model_construct(grid_resource=str(ad.get("GridResource", "")))
                    ),
                    scitoken=next(iter(scitokens), None),
                    idtoken=next((name for name in inputs if name.endswith(".idtoken")), None),
                    proxy=next(iter(proxies), None),
                    names=frozenset().union(*files),
                )
            )
        return found
