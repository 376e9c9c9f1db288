"""Deleting what has ended, when asked to."""
