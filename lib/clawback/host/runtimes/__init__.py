"""Adapters that convert each agent runtime's live events and transcripts to the same records.

To add a runtime, define a `Runtime` (see `adapter`) in a new module here, and list it in `registry.RUNTIMES`. If an
environment variable locates its files, also add that name to the variables that `admin.install` saves for jobs.
"""
