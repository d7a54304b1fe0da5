"""Scores of a frozen backbone."""
