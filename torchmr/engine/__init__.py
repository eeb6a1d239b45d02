"""What every method stands on: its base class, the driver, likelihood modules, LD, backgrounds and regression."""
