"""timm's models behind one interface.

Shapes everywhere: B images, C channels, H x W pixels, p patch side, L patches in an image,
K patches kept, M patches masked, P class and register tokens, D width.
"""
