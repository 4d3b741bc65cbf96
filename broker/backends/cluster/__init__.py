"""The base of batch systems that are driven by commands, on this machine or on a login node."""
