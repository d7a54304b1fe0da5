"""The layers and position embeddings that families and objectives share."""
