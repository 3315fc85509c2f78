"""No exporter writes this: only the passes for `--frame` add it."""
