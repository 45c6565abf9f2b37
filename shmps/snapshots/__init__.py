"""Copies of all tables at one moment, in shared memory: numbered ones for readers, and cuts for recovery."""
