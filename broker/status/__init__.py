"""One picture of the broker, the conditions found in it, and the views of both. Nothing here writes."""
