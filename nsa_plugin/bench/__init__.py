"""What `nsa-plugin bench` measures: one rank's share of a real-size model, with no weights."""
