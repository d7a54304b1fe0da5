"""Labels that lie apart from their images, in tables and mask files. `attach` joins the two."""
