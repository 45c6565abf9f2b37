"""Showing jobs to people: before they run, while they run and afterwards."""
