"""The build cache: what a launch need not do twice."""
