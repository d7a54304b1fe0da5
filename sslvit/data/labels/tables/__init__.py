"""Reads labels and groups from a table: its rows, its layout, its columns and their cells."""
