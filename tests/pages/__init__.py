"""Runs a page of the manual as a reader would. CONTRIBUTING.md has the rules for a page."""
