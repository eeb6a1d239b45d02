"""Estimators of several exposures' direct effects."""
