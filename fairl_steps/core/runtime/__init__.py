"""One job at run time: its supervisor, its workers and the record of why it failed."""
