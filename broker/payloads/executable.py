"""`pilot.executable`: the operator's own program."""

from dataclasses import replace

from broker.backends.protocol import Batch
from broker.config.effective import Config
from broker.config.fields import Table
from broker.model.requests import Request
from broker.payloads.protocol import Payload


class ExecutablePayload(Payload):
    def build(self, batch: Batch[Table], config: Config, request: Request | None) -> Batch[Table]:
        assert batch.pilot.executable
        return replace(batch, executable=batch.pilot.executable)
