"""What several objectives share. V views of an image; K prototypes, in self-distillation."""
