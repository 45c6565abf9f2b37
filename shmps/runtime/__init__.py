"""The processes of a job, and how they talk. docs/architecture.md has the picture."""
