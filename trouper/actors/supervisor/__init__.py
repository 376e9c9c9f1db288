"""Supervisors: runs that start other runs, and restart those that fail."""
