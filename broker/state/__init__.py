"""All that changes while the daemon runs. The ledger is its only writer."""
