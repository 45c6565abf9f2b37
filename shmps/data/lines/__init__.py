"""Formats in which each line lists its own features: libsvm, libffm and Vowpal Wabbit's text."""
