"""Types and utilities that all stages share."""
