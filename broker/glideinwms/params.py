"""The settings that a Frontend's request gives its pilots."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from broker.model.requests import Request

# The options of glidein_startup.sh for the Frontend's staging area, by attribute of the request's ad.
WEB_OPTIONS = {
    "WebURL": "-clientweb",
    "WebDescriptSign": "-clientsign",
    "WebSignType": "-clientsigntype",
    "WebDescriptFile": "-clientdescript",
    "GroupName": "-clientgroup",
    "WebGroupURL": "-clientwebgroup",
    "WebGroupDescriptSign": "-clientsigngroup",
    "WebGroupDescriptFile": "-clientdescriptgroup",
}
PARAM = "GlideinParam"
_NAME = re.compile(r"[\w.@:+-]+", re.ASCII)
WORD = re.compile(r"[\w.,:/@%+=~-]+", re.ASCII)


@dataclass(frozen=True, slots=True)
class FrontendParams:
    """Raises ValueError for any text that could inject something into a submit description."""

    client_name: str  # FRONTEND.GROUP
    credential_id: str = "none"
    web: Mapping[str, str] = field(default_factory=dict)  # By the keys of WEB_OPTIONS.
    params: Mapping[str, str] = field(default_factory=dict)  # Without the prefix GlideinParam.
    idle_lifetime: int = 0  # Seconds; 0 for none.
    project_id: str = ""
    files: tuple[Path, ...] = ()  # Credentials that are sent with the pilot.

    def __post_init__(self) -> None:
        for what, texts, pattern in (
            ("client name", [self.client_name], _NAME),
            ("credential id", [self.credential_id], _NAME),
            ("parameter name", self.params, _NAME),
            ("staging area", self.web.values(), WORD),
            ("project id", filter(None, [self.project_id]), WORD),
        ):
            for text in texts:
                if not pattern.fullmatch(text):
                    raise ValueError(f"{text[:80]!r} is not a valid {what}")
        for name, value in self.params.items():
            if not value.isprintable():
                raise ValueError(f"the parameter {name} has a control character")

    @property
    def tag(self) -> str:
        """Equal to the tag that a listing gives the pilots which the factory submitted for this request."""
        return f"{self.client_name}/{self.credential_id}"

    @property
    def parameters(self) -> dict[str, str]:
        """For `Request.parameters`, from where `params_of` reads them back."""
        return {"frontend": _JSON.dump_json(self).decode()}


_JSON = TypeAdapter(FrontendParams)


def params_of(request: Request | None, client: str) -> FrontendParams:
    """A request that does not come from a Frontend gives only its client's name."""
    if request and "frontend" in request.parameters:
        return _JSON.validate_json(request.parameters["frontend"])
    client_name, slash, credential_id = (request.tag if request else "").partition("/")
    return FrontendParams(client_name, credential_id) if slash else FrontendParams(client)
