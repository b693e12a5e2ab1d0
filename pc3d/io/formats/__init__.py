"""A reader and a writer for each file format. `registry` selects them by extension."""
