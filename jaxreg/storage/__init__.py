"""The file format, and the serialization of each result type."""
