"""The public losses: argument checks, per-token maths and reductions."""
