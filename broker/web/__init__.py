"""Translates HTTP into calls of `Broker` and `status`, and serves the dashboard."""
