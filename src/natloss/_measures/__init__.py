"""The public functions: documentation, checks of shape and options, and no arithmetic."""
