"""Who holds which tokens and classes, and every collective."""
