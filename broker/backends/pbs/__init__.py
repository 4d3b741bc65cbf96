"""Pilots in a cluster of OpenPBS or PBS Professional."""

from broker.backends.pbs.backend import PbsBackend
from broker.backends.pbs.qsub import PbsOptions

__all__ = ["PbsBackend", "PbsOptions"]
