"""Where jobs run: what they ask for there, and when they are tried again."""
