"""Run folders. docs/format.md describes what they hold."""
