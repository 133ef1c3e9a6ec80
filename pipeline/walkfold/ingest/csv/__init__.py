"""Reader for delimited text files."""
