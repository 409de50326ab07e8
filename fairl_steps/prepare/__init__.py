"""The step that turns a data source into rows."""
