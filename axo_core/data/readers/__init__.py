"""Sources and file formats, read as records."""
