"""Means over a whole optimizer step, and over sequences."""
