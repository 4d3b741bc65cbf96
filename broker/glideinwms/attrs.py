"""Sorts an entry's `attributes` by where the factory puts them: its ad, staged files or arguments."""

import re
from dataclasses import dataclass

from broker.config.effective import Entry
from broker.config.fields import Scalar
from broker.config.glideinwms import Factory, Startup
from broker.glideinwms.workdir import read_literals

# Every factory's defaults. A Frontend sends no token to an entry without CONDOR_VERSION.
_PARAMETERS: dict[str, Scalar] = {
    "GLIDEIN_Report_Failed": "NEVER",
    "CONDOR_OS": "default",
    "CONDOR_ARCH": "default",
    "CONDOR_VERSION": "default",
    "GLIDEIN_Collector": "Fake",
}


@dataclass(frozen=True, slots=True)
class Attrs:
    published: dict[str, Scalar]  # In the entry's ad, under their names.
    parameters: dict[str, Scalar]  # In the ad as GlideinParamNAME; a Frontend's value wins.
    constants: dict[str, Scalar]  # Staged.
    variables: dict[str, str]  # Staged: how each is exported to the slot and the job.


def attrs_of(factory: Factory, entry: Entry, startup: Startup) -> Attrs:
    """The entry's attributes override the global ones. Raises ValueError if one cannot be staged."""
    attrs = Attrs(
        published={**read_literals(factory.work_dir / "attributes.cfg")},
        parameters={**_PARAMETERS, **read_literals(factory.work_dir / "params.cfg")},
        constants={},
        variables={},
    )
    for name, value in {**entry.attributes, **_built_in(entry, startup)}.items():
        refusal = "glidein_startup.sh cannot take the attribute"
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII):
            raise ValueError(f"{refusal} {name!r}: use letters, digits and _")
        if not str(value).isprintable():
            raise ValueError(f"{refusal} {name}: it has a control character")
        flags = startup.flags.get(name, ())
        if "parameter" in flags:
            attrs.parameters[name] = value
        else:
            attrs.constants[name] = value
            if "unpublished" not in flags:
                attrs.published[name] = value
        if "slot" in flags or "job" in flags:
            plain = "expression" in flags or isinstance(value, bool)
            kind = "C" if plain else "S" if isinstance(value, str) else "I"
            attrs.variables[name] = (
                f"{kind} - + N {'Y' if 'slot' in flags else 'N'} {'+' if 'job' in flags else '-'}"
            )
    attrs.variables["GLIDEIN_REQUIRE_VOMS"] = f"I {startup.require_voms} + N Y +"
    return attrs


def _built_in(entry: Entry, startup: Startup) -> dict[str, str]:
    """An entry with several sub-entries advertises the gatekeeper of the first."""
    first = next(iter(entry.sub_entries.values()))
    grid_type, _, gatekeeper = (getattr(first.options, "grid_resource", None) or "").partition(" ")
    values = {
        "GLIDEIN_Gatekeeper": gatekeeper,
        "GLIDEIN_GridType": grid_type,
        "GLIDEIN_REQUIRE_VOMS": str(startup.require_voms),
        "GLIDEIN_TrustDomain": startup.trust_domain,
        "GLIDEIN_SupportedAuthenticationMethod": startup.auth_method,
        "GLIDEIN_SlotsLayout": startup.slots_layout,
        "GLIDEIN_WorkDir": startup.work_dir,
        "GLIDEIN_Verbosity": startup.verbosity,
        "GLIDEIN_ProxyURL": startup.proxy_url,
    }
    return {name: value for name, value in values.items() if value}
