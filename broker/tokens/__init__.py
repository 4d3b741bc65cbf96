"""Gets a token for each gateway from an OAuth 2.0 issuer, and keeps it fresh."""
