"""`build`, `compare`, `bench` and `Session`: from files and keywords to the search."""
