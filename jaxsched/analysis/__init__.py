"""The diagnosis of a set-up, and plots."""
