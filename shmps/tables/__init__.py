"""Tables: what users declare, how it lies in an arena, and the kernels that read and update one shard."""
