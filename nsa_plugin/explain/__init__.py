"""Foresee what a server would decide for a launch line, from the model's config alone."""
