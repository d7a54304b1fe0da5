"""A search for images that show one picture, even if saved again, resized, mirrored or cropped.

Descriptors propose look-alikes, aligned thumbnails sift them, and the images themselves confirm.
A pair must be much closer than the other look-alikes, so that parts under a fixed camera are not
taken for copies. No model takes part, so every command finds the same pairs.
"""

from sslvit.features.duplicates.search import SIDE as SIDE
from sslvit.features.duplicates.search import find as find
from sslvit.features.duplicates.search import plain_decoder as plain_decoder
from sslvit.features.duplicates.search import thumbnails as thumbnails
