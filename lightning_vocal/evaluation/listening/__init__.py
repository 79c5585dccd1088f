"""Blind listening tests: making the site, and reading the ratings that come back."""
