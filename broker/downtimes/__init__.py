"""Reads the downtimes that sites announce, and closes the gateways that they name."""
