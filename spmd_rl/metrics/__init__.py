"""Measuring a run, and writing down what was measured."""
