"""The gridmanager's limit on the jobs that it has at one site."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from broker.backends.htcondor.description import HTCondorOptions, grid_resource, grid_type_of
from broker.backends.protocol import Batch, SiteLimit
from broker.config.tables import Credentials
from broker.model.pilots import Place

SETTING = "GRIDMANAGER_MAX_SUBMITTED_JOBS_PER_RESOURCE"
_DEFAULT = 1000


def limits(batches: Sequence[Batch[HTCondorOptions]], settings: Mapping[str, str]) -> Iterator[SiteLimit]:
    """One for each site and credential, as the gridmanager counts. A `batch` site has one for all."""
    sharing: dict[tuple[str, tuple[str, ...], Credentials | None], list[Place]] = defaultdict(list)
    for batch in batches:
        if grid_type := grid_type_of(batch.options):
            words = grid_resource(batch.options)
            site = words if words[0].lower() != grid_type else words[1:]  # `slurm` is `batch slurm`.
            credentials = None if grid_type == "batch" else batch.credentials
            sharing[grid_type, tuple(site), credentials].append(batch.place)
    for (grid_type, address, _), places in sharing.items():
        of_type = f"{SETTING}_{grid_type.upper()}"
        names = (f"GRIDMANAGER.{of_type}", of_type, f"GRIDMANAGER.{SETTING}")
        name = next(filter(settings.__contains__, names), SETTING)
        most = _limit(settings.get(name, ""), "".join(address[1:2] if grid_type == "batch" else address[:1]))
        yield SiteLimit(
            f"gridmanager's limit at {' '.join((grid_type, *address))}",
            f"the schedd sends only {most} at a time, and the rest wait unsent",
            f"raise {name} in the schedd's configuration, or lower max_total",
            max_pilots=most,
            places=tuple(places),
        )


def _limit(value: str, site: str) -> int:
    """From `LIMIT[, PART_OF_A_SITES_NAME, LIMIT]...`. The last pair that fits wins."""
    limit, *pairs = value.replace(",", " ").split() or [""]
    for part, own in zip(pairs[::2], pairs[1::2], strict=False):
        if part in site:
            limit = own
    return (int(limit) if limit.isdecimal() else 0) or _DEFAULT
