"""`bench`: a back end's measured throughput."""

import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from broker.cli import common
from broker.cli.common import argument, bad_usage, fail, failing_on, option, say

if TYPE_CHECKING:
    from broker.bench.trial import Trial

app = typer.Typer()

_CALLS = {"submit": "submission", "list": "listing", "full_list": "full listing"}


@app.command()
def bench(
    backend: Annotated[str, argument("BACKEND", "A back end's name.")],
    duration: Annotated[str, option("--duration TIME", "How long to measure.")] = "20s",
    count: Annotated[int, option("--count N", "The most pilots to submit.", min=1, max=100_000)] = 2000,
    batch: Annotated[int, option("--batch N", "Pilots in one submission.", min=1)] = 10,
    entry: Annotated[str | None, option("--entry E", "Send this entry's pilot. Default: the first.")] = None,
    config: common.ConfigOption = common.DEFAULT_CONFIG,
    as_json: common.JsonOption = False,
) -> None:
    """Measure a back end with held test pilots, and remove them afterwards."""
    import asyncio

    from broker.backends.protocol import BackendError
    from broker.bench.trial import Trial, trial_backend, trial_batch
    from broker.daemon import StoreError, silence_logs
    from broker.daemon.state import locked

    seconds = common.seconds_of("--duration", duration)
    if not 0 < seconds <= 86400:
        bad_usage("--duration must be above zero, and at most a day.")
    settings = common.load(config)
    queue = trial_backend(settings, common.chosen("back end", backend, settings.backends))
    if (sample := trial_batch(settings, queue, entry)) is None:
        bad_usage(f'No enabled entry called "{entry}" sends pilots through {backend}.')
    silence_logs()
    trial = Trial(queue, sample, _Progress().tell)
    settings.broker.state_dir.mkdir(mode=0o750, parents=True, exist_ok=True)  # As the daemon would make it.
    try:
        with failing_on(StoreError), locked(queue.state_dir):
            asyncio.run(_run(trial, seconds, count, batch))
    except BackendError as error:
        fail(f"The back end {backend} cannot be measured: {error}")
    except asyncio.CancelledError:
        fail(f"Gave up. Pilots of {queue.broker_name} may be left; the next `bench` removes them.")

    figures, problems = trial.tally.figures(), trial.problems
    if not figures["submitted"]:
        problems.append("No pilot was accepted.")
    if any(figures["data_errors"].values()):
        problems.append("The listings do not match what was submitted.")
    if as_json:
        common.print_json({"backend": backend, **figures, "problems": problems})
    else:
        _show(backend, figures)
    if problems:
        fail("\n".join(problems))


async def _run(trial: "Trial", duration: float, count: int, batch_size: int) -> None:
    import asyncio
    import signal

    loop, work = asyncio.get_running_loop(), asyncio.create_task(trial.run(duration, count, batch_size))

    def interrupt() -> None:
        trial.stop("Interrupted: the figures are for the time until then.")
        loop.add_signal_handler(signal.SIGINT, work.cancel)
        _note("Stopping, and removing the test pilots. Ctrl-C again leaves them.")

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.add_signal_handler(number, interrupt)
    await work


def _note(text: str) -> None:
    """A terminal that has gone must not keep the pilots from being removed."""
    with suppress(OSError):
        say(text, err=True)


class _Progress:
    """Prints progress on standard error: each second on a terminal, less often in a log."""

    def __init__(self) -> None:
        self._began = self._due = time.monotonic()
        self._last = ""

    def tell(self, text: str) -> None:
        if text != self._last and (now := time.monotonic()) >= self._due:
            _note(f"{now - self._began:4.0f}s  {text}")
            self._last, self._due = text, now + (1 if sys.stderr.isatty() else 5)


def _show(backend: str, figures: dict[str, Any]) -> None:
    def milliseconds(seconds: dict[str, float | None]) -> list[int | None]:
        return [None if each is None else round(each * 1000) for each in seconds.values()]

    for what in ("submitted", "seen"):
        say(f"{what.capitalize()}: {figures[what]} pilots, {figures[f'{what}_per_second']} a second")
    errors = (f"{number} {kind.replace('_', ' ')}" for kind, number in figures["data_errors"].items())
    say(f"Data errors: {', '.join(errors)}\n")
    rows = [
        (label, calls["calls"], calls["timeouts"], calls["failures"], *milliseconds(calls["seconds"]))
        for key, label in _CALLS.items()
        if (calls := figures[key])
    ]
    rows.append(("until seen", None, None, None, *milliseconds(figures["seconds_until_seen"])))
    common.print_table(["", "CALLS", "TIMEOUTS", "FAILURES", "P50 MS", "P90 MS", "P99 MS", "MAX MS"], rows)
    for key, label in _CALLS.items():
        for error, times in figures[key]["errors"].items():
            say(f"{times} x {label}: {error}")
    if suggested := figures["suggested"]:
        rates = ", ".join(f"{key} = {suggested[key]}" for key in ("max_per_minute", "max_per_hour"))
        say(f'\nSuggested for [broker]: interval = "{suggested["interval"]}", or longer')
        say(f"Suggested for [backends.{backend}]: limits = {{ {rates} }}, or lower")
