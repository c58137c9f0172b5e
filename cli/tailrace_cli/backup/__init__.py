"""Copying all stored state to a folder, and putting it back."""
