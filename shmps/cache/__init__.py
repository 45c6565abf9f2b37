"""The cache: what a launch need not do twice. It never changes a result, and a job runs without it.

folder   where it is, and whether it is on     entries  reading and writing
room     the size cap and eviction             reports  list, clear and explain
"""
