"""The public losses, each a few lines on top of `per_token`."""
