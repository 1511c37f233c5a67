"""The lessons' figures, a module for each lesson."""
