"""`patch`, and a table of the losses of torch that have no softmax."""
