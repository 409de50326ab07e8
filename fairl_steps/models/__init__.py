"""Loading models, and running them so that shared tokens are computed once."""
