"""Jobs in which the scheduler hands tasks to free workers: evolution strategies and federated rounds.

To the rest of the runtime such a job has one worker, the coordinator, which runs in the scheduler's process. It alone
changes tables and has a place in checkpoints. The pool's workers only read snapshots, so each can be replaced alone.
"""
