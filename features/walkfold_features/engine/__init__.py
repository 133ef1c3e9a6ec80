"""Runs a plan over blocks of rows, carrying state from one block to the next."""
