"""One file for each family of timm models."""
