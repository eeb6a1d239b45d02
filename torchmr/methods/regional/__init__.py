"""Methods for all the variants of one region."""
