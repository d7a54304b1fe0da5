"""Decodes image files of any format, depth and number of bands into pixels."""
