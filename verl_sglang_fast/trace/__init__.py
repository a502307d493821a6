"""Dry runs of the export and of the loader, and the checks for a changed model."""
