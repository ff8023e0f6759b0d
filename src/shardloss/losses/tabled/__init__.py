"""torch's losses that have no softmax, on DTensors: a table of them and one way to evaluate it.

Imported only once a DTensor is seen.
"""
