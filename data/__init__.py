"""Chat formats, padding schemes, tasks and downloads."""
