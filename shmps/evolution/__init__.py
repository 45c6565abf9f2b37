"""Evolution strategies. strategy.py is the maths; job.py runs it on a pool, and ask_tell.py with no processes."""
