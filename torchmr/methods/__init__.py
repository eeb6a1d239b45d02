"""The estimators. Each is one file or folder, and one line in `registry`."""
