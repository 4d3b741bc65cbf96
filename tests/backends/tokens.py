"""Tokens as the broker sees them: it reads their claims, and checks no signature."""

import base64
import json


def token(subject="astro", issuer="cm.example.org", **claims):
    text = json.dumps({"iss": issuer, "sub": subject, **claims}).encode()
    return b"eyJ9." + base64.urlsafe_b64encode(text).rstrip(b"=") + b".c2ln\n"


def replace_file(path, content):
    path.with_name("draft").write_bytes(content)
    return path.with_name("draft").replace(path)
