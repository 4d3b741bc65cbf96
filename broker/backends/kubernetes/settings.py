"""The keys of `[backends.X]`, and of an entry's `kubernetes` table."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from broker.backends import BackendSettings, Items, Table
from broker.backends.kubernetes.tags import PREFIX
from broker.config.fields import Duration, FilePath, must_match

CONTAINER = "pilot"

_NAMESPACE = must_match(
    r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "{!r} is no namespace: it takes lower-case letters, digits and -"
)
_Word = Annotated[str, must_match(r"\S+", "{!r} must be one word")]


class KubernetesSettings(BackendSettings):
    settle: Duration = 60.0  # The API server works on a request for up to a minute.
    namespace: Annotated[str, _NAMESPACE]
    kubeconfig: FilePath | None = None
    service_account: bool = False  # That of the pod in which the broker runs.

    @model_validator(mode="after")
    def _has_one_login(self) -> Self:
        if bool(self.kubeconfig) == self.service_account:
            raise ValueError("give either kubeconfig or, for a broker in a pod, service_account = true")
        return self


class Toleration(Table):
    key: str | None = None
    operator: Literal["Equal", "Exists", "Lt", "Gt"] | None = None
    value: str | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    tolerationSeconds: int | None = None  # Spelled as in a pod.


class Metadata(Table):
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)

    @field_validator("labels", "annotations")
    @classmethod
    def _are_no_tags(cls, given: dict[str, str]) -> dict[str, str]:
        if any(key.startswith(PREFIX) for key in given):
            raise ValueError(f"names that begin with {PREFIX} are the broker's tags")
        return given


class Template(Table):
    metadata: Metadata = Metadata()
    spec: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("spec")
    @classmethod
    def _leaves_the_pilot_alone(cls, spec: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if "restartPolicy" in spec:
            raise ValueError("cannot set restartPolicy, since a pilot runs once")
        if "activeDeadlineSeconds" in spec:
            raise ValueError("cannot set activeDeadlineSeconds: set pilot.walltime")
        containers = spec.get("containers", [])
        for container in containers if isinstance(containers, list) else [None]:
            if not isinstance(container, dict) or container.get("name") != CONTAINER:
                raise ValueError(
                    f'containers must be a list with only name = "{CONTAINER}"; put others in initContainers'
                )
            if container.keys() & {"command", "args"}:
                raise ValueError("cannot set the pilot's command or args: set pilot.executable and arguments")
        return spec


class KubernetesOptions(Table):
    image: _Word | None = None
    node_selector: dict[str, str] = Field(default_factory=dict)
    tolerations: Items[Toleration] = ()
    priority_class: _Word | None = None
    template: Template = Template()
