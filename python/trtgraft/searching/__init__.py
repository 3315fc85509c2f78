"""The one way to an engine: candidates are built, checked, repaired and timed."""
