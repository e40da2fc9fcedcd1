"""One or more files as a table, in memory or streamed."""
