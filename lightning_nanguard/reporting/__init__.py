"""Records as text, in the journal and in the loggers."""
