"""The metadata that decode graphs read, refreshed by one launch before each replay."""
