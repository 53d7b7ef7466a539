"""The bundle, and the one pipeline that the CLI, Python and HTTP all run."""
