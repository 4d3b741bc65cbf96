"""The broker beside COBalD/TARDIS. See __main__.py, and docs/efficiency.md for the method."""
