"""Federated rounds. schedule.py and averaging.py are the maths; job.py runs them on a pool."""
