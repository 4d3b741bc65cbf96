"""What a pilot runs, and how its output is read."""
