"""Processing from input files to labelled output files, of any size and number."""
