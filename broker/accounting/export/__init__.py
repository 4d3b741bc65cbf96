"""Sends ended pilots to APEL, AUDITOR and OpenSearch."""
