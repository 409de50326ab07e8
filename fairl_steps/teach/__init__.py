"""The step that stores a teacher's likeliest tokens, for any number of students."""
