"""Teachers: image networks that embed rendered views."""
