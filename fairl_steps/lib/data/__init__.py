"""From users' files to rows, and from rows to tokens."""
