"""`SVSValidation` and its parts. Start at `callback.py`."""
