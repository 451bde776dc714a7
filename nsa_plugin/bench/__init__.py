"""What `nsa-plugin bench` measures: one rank's share of a real-size model, or all of it."""
