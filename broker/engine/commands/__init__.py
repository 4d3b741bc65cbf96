"""The commands of `Broker`, by subject, each beside the models of its arguments and reply."""
