"""What each command chooses, from the images and the machine."""
