"""The name by which a CE knows that a token is meant for it."""

from broker.backends.htcondor.description import HTCondorOptions, grid_resource, grid_type_of


def audience_of(options: HTCondorOptions) -> str | None:
    """An HTCondor-CE expects its collector's `host:port`.

    An ARC CE has no default. It gets its address as written, as it does from GlideinWMS.
    """
    position = {"condor": 2, "arc": 1}.get(grid_type_of(options) or "")
    words = grid_resource(options)
    return words[position].lower() if position and position < len(words) else None
