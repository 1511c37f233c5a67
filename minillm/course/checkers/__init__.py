"""The exercise checkers, a module for each lesson. Each raises Mistake, or returns."""
