"""The step that gives rewards to an inference job's responses."""
