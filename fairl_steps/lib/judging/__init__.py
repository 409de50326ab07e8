"""Language models and endpoints as judges of replies."""
