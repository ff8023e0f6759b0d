"""torch.library ops over interchangeable backends. Nothing here knows of ranks."""
