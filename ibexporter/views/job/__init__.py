"""Views of a whole job."""
