"""The process in which HTCondor's bindings run, since they hold the GIL while they wait."""

from broker.process import worker
from broker.process.environment import LOGIN_FILES


class Worker(worker.Worker):
    INHERITS = ("CONDOR_CONFIG", "_CONDOR_*", "_condor_*", "BEARER_TOKEN_FILE", *LOGIN_FILES)
