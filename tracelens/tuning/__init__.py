"""Trials of candidate plans on the user's own command."""
