"""Files to pixels: videos, images, and the faces in them."""
