"""The sections that every job file has, and reading TOML with errors that name the fix."""
