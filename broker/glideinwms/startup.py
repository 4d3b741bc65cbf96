"""`pilot.glideinwms`: runs glidein_startup.sh with the arguments and attributes that the factory gives it."""

import re
import socket
import time
import zlib
from dataclasses import replace
from functools import partial

from broker.backends.htcondor.backend import HTCondorSettings
from broker.backends.htcondor.description import HTCondorOptions
from broker.backends.protocol import Batch
from broker.config.effective import Config
from broker.config.fields import Scalar, Table
from broker.config.glideinwms import Factory, Startup
from broker.glideinwms.attrs import Attrs, attrs_of
from broker.glideinwms.main_files import Signature, verify
from broker.glideinwms.output import decode, explain
from broker.glideinwms.params import WEB_OPTIONS, WORD, FrontendParams, params_of
from broker.glideinwms.staging import StagedEntry, stage_of
from broker.model.requests import Request
from broker.model.staging import StagingError
from broker.payloads.protocol import Payload

SCRIPT = "glidein_startup.sh"
_UNSTAGED = Signature("UNSTAGED", "UNSTAGED")  # Lets `check` and `render` work without the factory's files.
_OVERLOAD = "GLIDEIN_OVERLOAD_ENABLED"
_OVERRUN_SECONDS = 12 * 3600

# The script's escapes for special characters in a parameter's value.
_SPECIAL = ".,&\\|`\"'=+-<>(){}[]#$*?!~:; "
_NAMES = """dot comma amp backslash pipe fork quot singquot eq plus minus lt gt open close gopen gclose
    sopen sclose comment dollar star question not tilde colon semicolon nbsp"""
_ESCAPES = {ord(character): f".{name}," for character, name in zip(_SPECIAL, _NAMES.split(), strict=True)}


class StartupPayload(Payload):
    read_output = staticmethod(decode)
    read_ending = staticmethod(explain)

    def build(self, batch: Batch[Table], config: Config, request: Request | None) -> Batch[Table]:
        """A missing file of the factory is no error here: `prepare` reports it at submission."""
        factory, startup = config.glideinwms, batch.pilot.glideinwms
        place, options, backend = batch.place, batch.options, config.backends[batch.place.backend]
        if factory is None or startup is None:
            raise ValueError("pilot.glideinwms needs [glideinwms], the table of the factory's paths")
        if not isinstance(options, HTCondorOptions) or not isinstance(backend, HTCondorSettings):
            raise ValueError(f"{SCRIPT} is sent only through an htcondor back end")
        if odd := [each for each in batch.pilot.arguments if not WORD.fullmatch(each)]:
            raise ValueError(f"{SCRIPT} takes only plain words as further arguments: {odd[0]!r} is not one")
        given = params_of(request, place.client)
        attrs = attrs_of(factory, config.entries[place.entry], startup)
        try:
            stage = stage_of(
                factory, place.entry, attrs, startup.files, config.entries[place.entry].former_names
            )
            main, entry, prepare = stage.main, stage.entry, partial(_stage, factory, stage)
        except StagingError as error:
            main, entry, prepare = _UNSTAGED, _UNSTAGED, partial(_fail, error)

        params = {name: str(value) for name, value in {**attrs.parameters, **given.params}.items()}
        if overload := attrs.published.get(_OVERLOAD) or params.get(_OVERLOAD):
            params[_OVERLOAD] = str(_overload_enabled(str(overload), batch.id))
        schedd = backend.schedd or socket.gethostname()
        words = [
            f"-v {startup.verbosity} -name {factory.instance} -entry {place.entry}",
            f"-clientname {given.client_name} -schedd {schedd} -proxy {startup.proxy_url or 'None'}",
            f"-factory {config.broker.name} -web {factory.stage_url}",
            f"-sign {main.sha1} -signentry {entry.sha1} -signtype sha1",
            f"-descript {main.description} -descriptentry {entry.description}",
            f"-dir {startup.work_dir} -param_GLIDEIN_Client {given.client_name}",
            f"-submitcredid {given.credential_id} -slotslayout {startup.slots_layout}",
            *(f"{option} {given.web[name]}" for name, option in WEB_OPTIONS.items() if name in given.web),
            *(f"-param_{key} {text.translate(_ESCAPES)}" for key, text in params.items() if text.strip()),
            *batch.pilot.arguments,
            "-cluster $(Cluster) -subcluster $(Process)",
        ]
        grid_type = (options.grid_resource or "").partition(" ")[0]
        remove_at_site = config.upkeep_of(place.entry).remove_at_site
        submit = _submit_keys(startup, attrs, given, grid_type, remove_at_site) | {
            "arguments": " ".join(words) if grid_type == "condor" else f'"{" ".join(words)}"',
            "+GlideinWebBase": f'"{factory.stage_url}"',
            "+GlideinOverloadEnabled": params.get(_OVERLOAD, "False"),
        }
        credentials = batch.credentials
        if grid_type == "arc" and startup.auth_method == "grid_proxy":  # ARC prefers a token.
            credentials = credentials.model_copy(update={"scitoken_file": None})
        return replace(
            batch,
            executable=factory.work_dir / SCRIPT,
            pilot=batch.pilot.model_copy(update={"arguments": ()}),
            options=options.model_copy(update={"submit": submit | options.submit}),
            credentials=credentials,
            files=given.files,
            prepare=prepare,
        )


def with_factory_tags(batch: Batch[Table], factory: Factory, request: Request | None) -> Batch[Table]:
    """Add the attributes by which the factory would count the pilots as its own after a rollback."""
    place = batch.place
    given = params_of(request, place.client)
    frontend, _, security_class = place.client.partition(":")
    classes = factory.frontends[frontend].classes if frontend in factory.frontends else {}
    submit_file = "job.condor" if place.sub_entry == "default" else f"job.{place.sub_entry}.condor"
    tags = {
        "GlideinName": factory.instance,
        "GlideinClient": given.client_name,
        "GlideinFrontendName": place.client,
        "GlideinSecurityClass": security_class or "frontend",
        "GlideinCredentialIdentifier": given.credential_id,
        "GlideinEntrySubmitFile": f"entry_{place.entry}/{submit_file}",
        "fename": classes.get(security_class, frontend),
    }
    return replace(batch, tags=tags)


def _stage(factory: Factory, stage: StagedEntry) -> None:
    verify(factory, stage.main)
    stage.write()


def _fail(error: StagingError) -> None:
    raise error


def _overload_enabled(setting: str, batch_id: str) -> bool:
    """The setting is true, false or a percentage of batches, for which the random batch id decides."""
    if percent := re.fullmatch(r"\s*(100|[0-9]{1,2})%\s*", setting):
        return zlib.crc32(batch_id.encode()) % 100 < int(percent[1])
    return setting.strip().lower() == "true"


def _submit_keys(
    startup: Startup, attrs: Attrs, given: FrontendParams, grid_type: str, remove_at_site: bool
) -> dict[str, Scalar]:
    walltime = str(attrs.published.get("GLIDEIN_Max_Walltime", ""))
    walltime = walltime if walltime.isdecimal() else ""
    removals = []
    if lifetime := given.idle_lifetime:
        # A pilot that shows as idle at its site may be running.
        idle = "JobStatus == 1" if remove_at_site else "JobStatus == 1 && GridJobId is undefined"
        removals.append(f"GlideinSkipIdleRemoval =!= true && {idle} && time() - QDate > {lifetime}")
    if walltime:
        overrun = f"time() - EnteredCurrentStatus > GlideinMaxWalltime + {_OVERRUN_SECONDS}"
        removals.append(f"JobStatus == 2 && {overrun}")
    in_project = grid_type == "condor" and "project_id" in startup.auth_method
    idtoken = next((path for path in reversed(given.files) if path.suffix == ".idtoken"), "/dev/null")
    strings = {
        "environment": f"IDTOKENS_FILE={idtoken}",
        "+GlideinLogNr": time.strftime("%Y%m%d"),
        "+GlideinWorkDir": startup.work_dir,
        "+GlideinSlotsLayout": startup.slots_layout,
        "+GlideinProxyURL": startup.proxy_url,
        "+ProjectName": given.project_id if in_project else None,
    }
    optional = {"+GlideinMaxWalltime": walltime, "periodic_remove": " || ".join(removals)}
    return {
        "copy_to_spool": True,
        "transfer_executable": True,
        "stream_output": False,
        "stream_error": False,
        "job_ad_information_attrs": "GlideinOverloadEnabled",
        **{key: f'"{value}"' for key, value in strings.items() if value},
        **{key: value for key, value in optional.items() if value},
    }
