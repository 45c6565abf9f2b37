"""The systems that shmps is measured against, each at its best setting."""
