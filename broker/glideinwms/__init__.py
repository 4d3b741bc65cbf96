"""Replaces a GlideinWMS Factory. Nothing outside this package knows that factory's formats."""
